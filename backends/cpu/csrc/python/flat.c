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

#define AS_NAME(dtype, name, size) name,

int add_dtypes(PyObject *module) {
    static const char *const names[] = {EACH_DTYPE(AS_NAME)};
    dtype_numbers = PyDict_New();
    for (long dtype = 0; dtype_numbers && dtype < DTYPE_COUNT; dtype++) {
        PyObject *number = PyLong_FromLong(dtype);
        if (!number || PyDict_SetItemString(dtype_numbers, names[dtype], number) < 0)
            Py_CLEAR(dtype_numbers);
        Py_XDECREF(number);
    }
    PyObject *dtypes = dtype_numbers ? PyFrozenSet_New(dtype_numbers) : NULL;
    int status = PyModule_AddObjectRef(module, "DTYPES", dtypes);
    Py_XDECREF(dtypes);
    return status;
}

bool find_dtype(PyObject *name, Dtype *dtype) {
    PyObject *number = PyDict_GetItemWithError(dtype_numbers, name);
    if (number)
        *dtype = (Dtype)PyLong_AsLong(number);
    else if (!PyUnicode_Check(name))
        PyErr_SetString(PyExc_TypeError, "a dtype must be given by its name");
    return number != NULL;
}

FASTCALL(native_convert) {
    PARAMETERS("convert", "target", "offset", "dtype", "source", "source_offset", "source_dtype",
               "count", "stream")
    Py_ssize_t offset, source_offset, count;
    if (!read_size(args[1], &offset) || !read_size(args[4], &source_offset) ||
        !read_size(args[6], &count))
        return NULL;
    Dtype dtype, source_dtype;
    if (!find_dtype(args[2], &dtype) || !find_dtype(args[5], &source_dtype))
        return PyErr_Occurred() ? NULL : Py_NewRef(Py_NotImplemented);

    Py_ssize_t nbytes = times(count, (Py_ssize_t)size_of(dtype));
    Py_ssize_t source_nbytes = times(count, (Py_ssize_t)size_of(source_dtype));
    Call call = {0};
    if (hold_blocks(&call, args[0], args[3]) && check_range(&call.target, offset, nbytes) &&
        check_range(&call.source, source_offset, source_nbytes))
        run_convert(begin(&call, Py_MAX(nbytes, source_nbytes)), call.target.start + offset, dtype,
                    call.source.start + source_offset, source_dtype, (size_t)count);
    return finish(&call);
}
