/* Turns Python's call to copy many pieces into a job. */
#include "jobs/jobs.h"
#include "python/arguments.h"
#include "python/call.h"

static bool is_int64(const Py_buffer *view) {
    const char *format = view->format;
    if (*format == '@' || *format == '=' || *format == (PY_LITTLE_ENDIAN ? '<' : '>'))
        format++;
    return view->itemsize == 8 && (*format == 'q' || *format == 'l');
}

/* The caller releases `view`, even if this fails. */
static bool hold_offsets(PyObject *array, Py_buffer *view) {
    if (PyObject_GetBuffer(array, view, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT) < 0)
        return false;
    if (!is_int64(view))
        PyErr_Format(PyExc_TypeError, "offsets must be int64, not of format '%s'", view->format);
    return !PyErr_Occurred();
}

static bool check_counts(const Py_buffer *offsets, const Py_buffer *source_offsets) {
    if (offsets->len && offsets->len == source_offsets->len)
        return true;
    PyErr_Format(PyExc_ValueError,
                 "a batch needs as many offsets as source offsets, and at least one: not %zd and "
                 "%zd",
                 offsets->len / 8, source_offsets->len / 8);
    return false;
}

static bool check_pieces(const Operand *operand, const Py_buffer *offsets, Py_ssize_t nbytes) {
    for (size_t i = 0; i < (size_t)offsets->len / 8; i++) {
        int64_t offset = offset_at(offsets->buf, i);
        /* Where addresses have 32 bits, an offset may be too large for Py_ssize_t. */
        if (!check_range(operand, offset == (Py_ssize_t)offset ? (Py_ssize_t)offset : -1, nbytes))
            return false;
    }
    return true;
}

FASTCALL(native_copy_batch) {
    PARAMETERS("copy_batch", "target", "offsets", "source", "source_offsets", "nbytes", "stream")
    Py_ssize_t nbytes;
    Py_buffer offsets = {0}, source_offsets = {0};
    Call call = {0};
    if (read_size(args[4], &nbytes) && hold_offsets(args[1], &offsets) &&
        hold_offsets(args[3], &source_offsets) && check_counts(&offsets, &source_offsets) &&
        hold_blocks(&call, args[0], args[2]) && check_pieces(&call.target, &offsets, nbytes) &&
        check_pieces(&call.source, &source_offsets, nbytes)) {
        Batch batch = {
            .target = call.target.start,
            .source = call.source.start,
            .offsets = offsets.buf,
            .source_offsets = source_offsets.buf,
            .count = (size_t)offsets.len / 8,
            .nbytes = (size_t)nbytes,
        };
        run_batch(begin(&call, times(offsets.len / 8, nbytes)), batch);
    }
    PyObject *result = finish(&call);
    PyBuffer_Release(&offsets);
    PyBuffer_Release(&source_offsets);
    return result;
}
