/* Turns Python's calls on contiguous ranges into jobs. */
#include "jobs/jobs.h"
#include "python/arguments.h"
#include "python/call.h"

INLINE void copy(Call *call, Py_ssize_t offset, Py_ssize_t source_offset, Py_ssize_t nbytes) {
    if (check_range(&call->target, offset, nbytes) &&
        check_range(&call->source, source_offset, nbytes))
        run_copy(begin(call, nbytes), call->target.start + offset,
                 call->source.start + source_offset, (size_t)nbytes);
}

FASTCALL(block_write) {
    PARAMETERS("write", "offset", "source", "stream")
    Py_ssize_t offset;
    Py_buffer view;
    Call call = {0};
    if (read_size(args[0], &offset) && hold_block(&call.target, self, true) &&
        hold_buffer(&call.source, args[1], false, &view))
        copy(&call, offset, 0, view.len);
    return finish(&call);
}

FASTCALL(block_read) {
    PARAMETERS("read", "offset", "target", "stream")
    Py_ssize_t offset;
    Py_buffer view;
    Call call = {0};
    if (read_size(args[0], &offset) && hold_block(&call.source, self, false) &&
        hold_buffer(&call.target, args[1], true, &view))
        copy(&call, 0, offset, view.len);
    return finish(&call);
}

FASTCALL(block_copy_from) {
    PARAMETERS("copy_from", "offset", "source", "source_offset", "nbytes", "stream")
    Py_ssize_t offset, source_offset, nbytes;
    Call call = {0};
    if (read_size(args[0], &offset) && read_size(args[2], &source_offset) &&
        read_size(args[3], &nbytes) && hold_blocks(&call, self, args[1]))
        copy(&call, offset, source_offset, nbytes);
    return finish(&call);
}

FASTCALL(native_fill) {
    PARAMETERS("fill", "target", "offset", "nbytes", "pattern", "stream")
    Py_ssize_t offset, nbytes, period;
    char *pattern;
    Call call = {0};
    if (read_size(args[1], &offset) && read_size(args[2], &nbytes) &&
        PyBytes_AsStringAndSize(args[3], &pattern, &period) == 0 && check_itemsize(period) &&
        hold_block(&call.target, args[0], true) && check_range(&call.target, offset, nbytes))
        run_fill(begin(&call, nbytes), call.target.start + offset, (size_t)nbytes, pattern,
                 (size_t)period);
    return finish(&call);
}

/* Gives each dtype's name its number. Never changed once the module is loaded. */
static PyObject *dtype_numbers;

int add_dtypes(PyObject *module) {
    dtype_numbers = Py_BuildValue("{sisisi}", "float32", 0, "float16", 1, "bfloat16", 2);
    return dtype_numbers ? 0 : -1;
}

static Conversion find_conversion(PyObject *dtype, PyObject *source_dtype) {
    static const Conversion pairs[3][3] = {
        {CONVERSION_COUNT, F16_TO_F32, BF16_TO_F32},
        {F32_TO_F16, CONVERSION_COUNT, BF16_TO_F16},
        {F32_TO_BF16, F16_TO_BF16, CONVERSION_COUNT},
    };
    PyObject *to = PyDict_GetItem(dtype_numbers, dtype);
    PyObject *from = PyDict_GetItem(dtype_numbers, source_dtype);
    return to && from ? pairs[PyLong_AsLong(to)][PyLong_AsLong(from)] : CONVERSION_COUNT;
}

FASTCALL(native_convert) {
    PARAMETERS("convert", "target", "offset", "dtype", "source", "source_offset", "source_dtype",
               "count", "stream")
    Py_ssize_t offset, source_offset, count;
    if (!read_size(args[1], &offset) || !read_size(args[4], &source_offset) ||
        !read_size(args[6], &count))
        return NULL;
    if (!PyUnicode_Check(args[2]) || !PyUnicode_Check(args[5]))
        return PyErr_Format(PyExc_TypeError, "dtypes %R and %R must be names", args[2], args[5]);
    Conversion conversion = find_conversion(args[2], args[5]);
    if (conversion == CONVERSION_COUNT)
        Py_RETURN_NOTIMPLEMENTED;

    Py_ssize_t nbytes = times(count, (Py_ssize_t)signatures[conversion].size);
    Py_ssize_t source_nbytes = times(count, (Py_ssize_t)signatures[conversion].source_size);
    Call call = {0};
    if (hold_blocks(&call, args[0], args[3]) && check_range(&call.target, offset, nbytes) &&
        check_range(&call.source, source_offset, source_nbytes))
        run_convert(begin(&call, nbytes), conversion, call.target.start + offset,
                    call.source.start + source_offset, (size_t)count);
    return finish(&call);
}
