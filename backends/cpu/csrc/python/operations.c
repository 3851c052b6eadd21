/* Turns Python calls into jobs. Every range is checked here, since the jobs trust theirs. */
#include "python/native.h"

#include "jobs/jobs.h"

/* A job on fewer bytes ends sooner than the GIL could change hands. */
enum { RELEASE_GIL_FROM = 32 << 10 };

/* A job in progress, which keeps its memory alive and in place while other threads run. */
typedef struct {
    const Kernels *kernels;
    Py_buffer target, source;
    PyThreadState *thread;
} Call;

/* Returns the address at `offset` if there are `nbytes` from there on. Raises otherwise. */
static char *borrow(Py_buffer *view, PyObject *object, int flags, Py_ssize_t offset,
                    Py_ssize_t nbytes) {
    if (PyObject_GetBuffer(object, view, flags) < 0)
        return NULL;
    if (offset >= 0 && nbytes > 0 && nbytes <= view->len - offset)
        return (char *)view->buf + offset;
    PyErr_Format(PyExc_IndexError, "%zd bytes at offset %zd are not a range within %zd bytes",
                 nbytes, offset, view->len);
    return NULL;
}

static char *borrow_target(Call *call, PyObject *target, Py_ssize_t offset, Py_ssize_t nbytes) {
    return borrow(&call->target, target, PyBUF_WRITABLE, offset, nbytes);
}

static char *borrow_source(Call *call, PyObject *source, Py_ssize_t offset, Py_ssize_t nbytes) {
    return borrow(&call->source, source, PyBUF_SIMPLE, offset, nbytes);
}

static const Kernels *begin(Call *call, Py_ssize_t nbytes) {
    call->kernels = active_kernels;
    if (nbytes >= RELEASE_GIL_FROM)
        call->thread = PyEval_SaveThread();
    return call->kernels;
}

/* Returns None if the job was begun, and passes the exception on if it was not. */
static PyObject *finish(Call *call) {
    if (call->thread)
        PyEval_RestoreThread(call->thread);
    PyBuffer_Release(&call->target);
    PyBuffer_Release(&call->source);
    return call->kernels ? Py_NewRef(Py_None) : NULL;
}

/* Saturates, so that a size too large to compute is simply out of bounds. */
static Py_ssize_t times(Py_ssize_t a, Py_ssize_t b) {
    Py_ssize_t product;
    return __builtin_mul_overflow(a, b, &product) ? PY_SSIZE_T_MAX : product;
}

static bool is_itemsize(Py_ssize_t size) {
    if (size > 0 && 16 % size == 0)
        return true;
    PyErr_Format(PyExc_ValueError, "an item has 1, 2, 4, 8 or 16 bytes, not %zd", size);
    return false;
}

static PyObject *copy(PyObject *target, Py_ssize_t offset, PyObject *source,
                      Py_ssize_t source_offset, Py_ssize_t nbytes) {
    Call call = {0};
    char *to, *from;
    if ((to = borrow_target(&call, target, offset, nbytes)) &&
        (from = borrow_source(&call, source, source_offset, nbytes)))
        run_copy(begin(&call, nbytes), to, from, (size_t)nbytes);
    return finish(&call);
}

PyObject *block_write(PyObject *self, PyObject *args, PyObject *keywords) {
    static char *names[] = {"offset", "source", "stream", NULL};
    Py_ssize_t offset;
    Py_buffer source;
    PyObject *stream;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "ny*O:write", names, &offset, &source,
                                     &stream))
        return NULL;
    PyObject *result = copy(self, offset, source.obj, 0, source.len);
    PyBuffer_Release(&source);
    return result;
}

PyObject *block_read(PyObject *self, PyObject *args, PyObject *keywords) {
    static char *names[] = {"offset", "target", "stream", NULL};
    Py_ssize_t offset;
    Py_buffer target;
    PyObject *stream;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "nw*O:read", names, &offset, &target, &stream))
        return NULL;
    PyObject *result = copy(target.obj, 0, self, offset, target.len);
    PyBuffer_Release(&target);
    return result;
}

PyObject *block_copy_from(PyObject *self, PyObject *args, PyObject *keywords) {
    static char *names[] = {"offset", "source", "source_offset", "nbytes", "stream", NULL};
    Py_ssize_t offset, source_offset, nbytes;
    PyObject *source, *stream;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "nOnnO:copy_from", names, &offset, &source,
                                     &source_offset, &nbytes, &stream))
        return NULL;
    return copy(self, offset, source, source_offset, nbytes);
}

PyObject *native_fill(PyObject *module, PyObject *args) {
    PyObject *target, *bytes;
    Py_ssize_t offset, nbytes, period;
    char *pattern;
    if (!PyArg_ParseTuple(args, "OnnS:fill", &target, &offset, &nbytes, &bytes) ||
        PyBytes_AsStringAndSize(bytes, &pattern, &period) < 0 || !is_itemsize(period))
        return NULL;

    Call call = {0};
    char *to = borrow_target(&call, target, offset, nbytes);
    if (to)
        run_fill(begin(&call, nbytes), to, (size_t)nbytes, pattern, (size_t)period);
    return finish(&call);
}

/* Returns CONVERSION_COUNT if there is no kernel for this pair. */
static Conversion find_conversion(const char *dtype, const char *source_dtype) {
    Conversion found = 0;
    while (found < CONVERSION_COUNT && (strcmp(signatures[found].dtype, dtype) ||
                                        strcmp(signatures[found].source_dtype, source_dtype)))
        found++;
    return found;
}

PyObject *native_convert(PyObject *module, PyObject *args) {
    PyObject *target, *source;
    Py_ssize_t offset, source_offset, count;
    const char *dtype, *source_dtype;
    if (!PyArg_ParseTuple(args, "OnsOnsn:convert", &target, &offset, &dtype, &source,
                          &source_offset, &source_dtype, &count))
        return NULL;
    Conversion conversion = find_conversion(dtype, source_dtype);
    if (conversion == CONVERSION_COUNT)
        Py_RETURN_NOTIMPLEMENTED;

    Py_ssize_t nbytes = times(count, (Py_ssize_t)signatures[conversion].size);
    Py_ssize_t source_nbytes = times(count, (Py_ssize_t)signatures[conversion].source_size);
    Call call = {0};
    char *to, *from;
    if ((to = borrow_target(&call, target, offset, nbytes)) &&
        (from = borrow_source(&call, source, source_offset, source_nbytes)))
        run_convert(begin(&call, nbytes), conversion, to, from, (size_t)count);
    return finish(&call);
}

/* What a strided array occupies: when packed, and in its source around its first element. */
typedef struct {
    Py_ssize_t packed, before, span;
} Extent;

static bool parse_axis(Layout *layout, Extent *extent, PyObject *length_item, PyObject *step_item) {
    Py_ssize_t length, step;
    if (!PyArg_Parse(length_item, "n", &length) || !PyArg_Parse(step_item, "n", &step))
        return false;

    Py_ssize_t stride, reach;
    if (length < 1 || __builtin_mul_overflow(step, (Py_ssize_t)layout->itemsize, &stride) ||
        __builtin_mul_overflow(stride, stride < 0 ? 1 - length : length - 1, &reach) ||
        __builtin_add_overflow(extent->span, reach, &extent->span)) {
        PyErr_Format(PyExc_IndexError, "no buffer holds an axis of length %zd and stride %zd",
                     length, step);
        return false;
    }
    extent->before += stride < 0 ? reach : 0;
    extent->packed = times(extent->packed, length);
    layout->shape[layout->rank] = (size_t)length;
    layout->strides[layout->rank++] = length > 1 ? stride : 0;
    return true;
}

static bool parse_layout(Layout *layout, Extent *extent, Py_ssize_t itemsize, PyObject *shape,
                         PyObject *strides) {
    Py_ssize_t rank = PyTuple_Size(shape);
    if (rank < 1 || rank > MAX_AXES || rank != PyTuple_Size(strides)) {
        PyErr_Format(PyExc_ValueError, "shape %R and strides %R must have the same 1 to %d axes",
                     shape, strides, MAX_AXES);
        return false;
    }
    layout->itemsize = (size_t)itemsize;
    layout->rank = 0;
    *extent = (Extent){.packed = itemsize, .span = itemsize};
    for (Py_ssize_t axis = 0; axis < rank; axis++)
        if (!parse_axis(layout, extent, PyTuple_GetItem(shape, axis),
                        PyTuple_GetItem(strides, axis)))
            return false;
    return true;
}

PyObject *native_gather(PyObject *module, PyObject *args) {
    PyObject *target, *source, *shape, *strides;
    Py_ssize_t offset, source_offset, itemsize;
    Layout layout;
    Extent extent;
    if (!PyArg_ParseTuple(args, "OnOnnO!O!:gather", &target, &offset, &source, &source_offset,
                          &itemsize, &PyTuple_Type, &shape, &PyTuple_Type, &strides) ||
        !is_itemsize(itemsize) || !parse_layout(&layout, &extent, itemsize, shape, strides))
        return NULL;

    Py_ssize_t lowest = source_offset < 0 ? source_offset : source_offset - extent.before;
    Call call = {0};
    char *to, *from;
    if ((to = borrow_target(&call, target, offset, extent.packed)) &&
        (from = borrow_source(&call, source, lowest, extent.span)))
        run_gather(begin(&call, extent.packed), to, from + extent.before, &layout);
    return finish(&call);
}
