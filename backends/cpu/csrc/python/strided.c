/* Turns Python's calls on strided elements into jobs. */
#include "jobs/jobs.h"
#include "python/arguments.h"
#include "python/call.h"

/* The bytes that strided elements reach: how many lie before the first element, and in all. */
typedef struct {
    Py_ssize_t before, span;
} Extent;

static bool check_axes(PyObject *shape, PyObject *strides) {
    if (!PyTuple_Check(shape) || !PyTuple_Check(strides)) {
        PyErr_Format(PyExc_TypeError, "shape %R and strides %R must be tuples", shape, strides);
        return false;
    }
    Py_ssize_t rank = PyTuple_Size(shape);
    if (rank >= 1 && rank <= MAX_AXES && rank == PyTuple_Size(strides))
        return true;
    PyErr_Format(PyExc_ValueError, "shape %R and strides %R must have the same 1 to %d axes", shape,
                 strides, MAX_AXES);
    return false;
}

/* Reads the item size and the shape, and gives the bytes of all elements. */
static bool read_shape(Layout *layout, PyObject *itemsize, PyObject *shape, Py_ssize_t *nbytes) {
    if (!read_size(itemsize, nbytes) || !check_itemsize(*nbytes))
        return false;
    layout->itemsize = (size_t)*nbytes;
    layout->rank = (size_t)PyTuple_Size(shape);
    for (size_t axis = 0; axis < layout->rank; axis++) {
        Py_ssize_t length;
        if (!read_size(PyTuple_GetItem(shape, (Py_ssize_t)axis), &length))
            return false;
        if (length < 1 || (*nbytes = times(*nbytes, length)) == PY_SSIZE_T_MAX) {
            PyErr_Format(PyExc_IndexError, "no block holds the shape %R", shape);
            return false;
        }
        layout->axes[axis].length = (size_t)length;
    }
    return true;
}

typedef enum { TARGET, SOURCE } End;

/* Reads one end's `steps`, which count elements, into its strides, which count bytes. */
static bool read_strides(Layout *layout, End end, PyObject *steps, Extent *extent) {
    Py_ssize_t itemsize = (Py_ssize_t)layout->itemsize;
    *extent = (Extent){.span = itemsize};
    for (size_t i = 0; i < layout->rank; i++) {
        Axis *axis = &layout->axes[i];
        Py_ssize_t step, length = (Py_ssize_t)axis->length;
        if (!read_size(PyTuple_GetItem(steps, (Py_ssize_t)i), &step))
            return false;
        if (end == TARGET && step == 0 && length > 1) {
            PyErr_Format(PyExc_ValueError, "the target's strides %R must not be zero", steps);
            return false;
        }
        Py_ssize_t distance = step >= 0 ? step : step > PY_SSIZE_T_MIN ? -step : PY_SSIZE_T_MAX;
        Py_ssize_t reach = length > 1 ? times(distance, (length - 1) * itemsize) : 0;
        if (reach >= PY_SSIZE_T_MAX - extent->span) {
            PyErr_Format(PyExc_IndexError, "no block holds an axis of length %zd and stride %zd",
                         length, step);
            return false;
        }
        extent->span += reach;
        extent->before += step < 0 ? reach : 0;
        *(end == TARGET ? &axis->target_stride : &axis->source_stride) =
            length > 1 ? step * itemsize : 0;
    }
    return true;
}

INLINE bool check_extent(const Operand *operand, Py_ssize_t offset, Extent extent) {
    return check_range(operand, offset < 0 ? offset : offset - extent.before, extent.span);
}

FASTCALL(native_copy_strided) {
    PARAMETERS("copy_strided", "target", "offset", "strides", "source", "source_offset",
               "source_strides", "itemsize", "shape", "stream")
    PyObject *strides = args[2], *source_strides = args[5], *shape = args[7];
    Py_ssize_t offset, source_offset, nbytes;
    Layout layout;
    Extent extent, source_extent;
    Call call = {0};
    if (read_size(args[1], &offset) && read_size(args[4], &source_offset) &&
        check_axes(shape, source_strides) && check_axes(shape, strides) &&
        read_shape(&layout, args[6], shape, &nbytes) &&
        read_strides(&layout, SOURCE, source_strides, &source_extent) &&
        read_strides(&layout, TARGET, strides, &extent) && hold_blocks(&call, args[0], args[3]) &&
        check_extent(&call.target, offset, extent) &&
        check_extent(&call.source, source_offset, source_extent))
        run_strided(begin(&call, nbytes), call.target.start + offset,
                    call.source.start + source_offset, &layout);
    return finish(&call);
}
