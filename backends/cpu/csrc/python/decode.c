/* Turns Python's calls on quantized weights into jobs. They take buffers, and use each whole. */
#include "jobs/jobs.h"
#include "python/arguments.h"
#include "python/call.h"

#define AS_NAME(encoding, name, count, nbytes) name,

/* Returns false, with no exception if there is merely no kernel for these names. */
static bool find_kernel(Decoding *work, PyObject *dtype, PyObject *encoding, bool scaled) {
    static const char *const names[] = {EACH_ENCODING(AS_NAME)};
    if (!PyUnicode_Check(encoding)) {
        PyErr_SetString(PyExc_TypeError, "an encoding must be given by its name");
        return false;
    }
    if (!find_dtype(dtype, &work->dtype) || !is_float(work->dtype) || size_of(work->dtype) < 2)
        return false;
    for (work->encoding = 0; work->encoding < ENCODING_COUNT; work->encoding++)
        if (PyUnicode_CompareWithASCIIString(encoding, names[work->encoding]) == 0)
            return needs_scales(work->encoding) == scaled;
    return false;
}

static bool check_size(const char *name, const Operand *operand, Py_ssize_t nbytes) {
    if (operand->nbytes != nbytes)
        PyErr_Format(PyExc_ValueError, "the %s must have %zd bytes, not %zd", name, nbytes,
                     operand->nbytes);
    return operand->nbytes == nbytes;
}

static bool check_pieces(Encoding encoding, size_t count) {
    size_t piece = piece_of(encoding).count;
    if (count % piece)
        PyErr_Format(PyExc_ValueError, "%zu elements are not whole blocks of %zu", count, piece);
    return count % piece == 0;
}

static bool check_apart(const Operand *target, const Operand *input) {
    uintptr_t start = (uintptr_t)target->start, other = (uintptr_t)input->start;
    bool overlap = start < other + (size_t)input->nbytes && other < start + (size_t)target->nbytes;
    if (overlap)
        PyErr_SetString(PyExc_ValueError, "the target overlaps what is decoded into it");
    return !overlap;
}

static void decode(Call *call, Decoding work, Py_ssize_t count) {
    work.target = call->target.start, work.source = call->source.start, work.count = (size_t)count;
    if (check_size("target", &call->target, times(count, (Py_ssize_t)size_of(work.dtype))) &&
        check_pieces(work.encoding, work.count) &&
        check_size("source", &call->source, (Py_ssize_t)encoded_bytes(work.encoding, work.count)) &&
        check_apart(&call->target, &call->source))
        run_decode(begin(call, call->target.nbytes), work);
}

FASTCALL(native_decode_blocks) {
    PARAMETERS("decode_blocks", "target", "dtype", "source", "encoding")
    Decoding work = {0};
    if (!find_kernel(&work, args[1], args[3], false))
        return PyErr_Occurred() ? NULL : Py_NewRef(Py_NotImplemented);

    Py_buffer views[2];
    Call call = {0};
    if (hold_buffer(&call.target, args[0], true, &views[0]) &&
        hold_buffer(&call.source, args[2], false, &views[1]))
        decode(&call, work, call.target.nbytes / (Py_ssize_t)size_of(work.dtype));
    return finish(&call);
}

/* Reads one axis of `shape`, `block` and `origin`, which follow each other in `pairs`. */
static bool read_span(Span *span, PyObject *const *pairs, Py_ssize_t axis) {
    Py_ssize_t sizes[3];
    for (size_t i = 0; i < LENGTH(sizes); i++) {
        if (!PyTuple_Check(pairs[i]) || PyTuple_Size(pairs[i]) != 2) {
            PyErr_Format(PyExc_TypeError, "expected a tuple (rows, columns), not %R", pairs[i]);
            return false;
        }
        if (!read_size(PyTuple_GetItem(pairs[i], axis), &sizes[i]))
            return false;
    }
    Py_ssize_t length = sizes[0], block = sizes[1], origin = sizes[2];
    *span = (Span){(size_t)length, (size_t)block, (size_t)origin};
    if (length >= 0 && 0 <= origin && origin < block)
        return true;
    PyErr_Format(PyExc_ValueError, "no tile of shape %R begins within a block of %R at %R",
                 pairs[0], pairs[1], pairs[2]);
    return false;
}

static Py_ssize_t area(size_t rows, size_t columns) {
    return columns ? times((Py_ssize_t)rows, (Py_ssize_t)columns) : 0;
}

FASTCALL(native_decode_scaled) {
    PARAMETERS("decode_scaled", "target", "dtype", "source", "encoding", "scales", "shape", "block",
               "origin")
    Decoding work = {0};
    Span *rows = &work.scales.rows, *columns = &work.scales.columns;
    if (!read_span(rows, args + 5, 0) || !read_span(columns, args + 5, 1) ||
        !find_kernel(&work, args[1], args[3], true))
        return PyErr_Occurred() ? NULL : Py_NewRef(Py_NotImplemented);

    Py_ssize_t grid_bytes = times(area(blocks_in(*rows), blocks_in(*columns)), sizeof(float));
    Py_buffer views[3];
    Operand grid = {0};
    Call call = {0};
    if (check_pieces(work.encoding, columns->length) &&
        hold_buffer(&call.target, args[0], true, &views[0]) &&
        hold_buffer(&call.source, args[2], false, &views[1]) &&
        hold_buffer(&grid, args[4], false, &views[2]) && check_size("scales", &grid, grid_bytes) &&
        check_apart(&call.target, &grid)) {
        work.scales.grid = grid.start;
        decode(&call, work, area(rows->length, columns->length));
    }
    PyObject *result = finish(&call);
    release(&grid);
    return result;
}
