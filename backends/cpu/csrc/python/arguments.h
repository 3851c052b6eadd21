/* Reads the arguments of a FASTCALL function. A call by position costs two comparisons. */
#pragma once

#include "python/native.h"

/* Opens a FASTCALL function whose parameters, all required, have these names. Afterwards `args`
 * holds the arguments in that order, however they were passed. */
#define PARAMETERS(function, ...)                                                                  \
    static const char *const names[] = {__VA_ARGS__};                                              \
    PyObject *ordered[LENGTH(names)];                                                              \
    if (keywords || nargs != (Py_ssize_t)LENGTH(names)) {                                          \
        if (!order_arguments(ordered, function, names, LENGTH(names), args, nargs, keywords))      \
            return NULL;                                                                           \
        args = ordered;                                                                            \
    }

bool order_arguments(PyObject **ordered, const char *function, const char *const *names,
                     Py_ssize_t count, PyObject *const *args, Py_ssize_t nargs, PyObject *keywords);

/* Takes an int, or anything else with __index__. */
INLINE bool read_size(PyObject *object, Py_ssize_t *size) {
    *size = PyLong_CheckExact(object) ? PyLong_AsSsize_t(object)
                                      : PyNumber_AsSsize_t(object, PyExc_OverflowError);
    return *size != -1 || !PyErr_Occurred();
}

bool check_itemsize(Py_ssize_t size);

/* Saturates, so that a size too large to compute is simply out of bounds. `b` is positive. */
INLINE Py_ssize_t times(Py_ssize_t a, Py_ssize_t b) {
    if (a < 0)
        return -1;
    bool both_small = (a | b) >> (4 * sizeof a - 1) == 0;
    return both_small || a <= PY_SSIZE_T_MAX / b ? a * b : PY_SSIZE_T_MAX;
}
