#include "python/arguments.h"

static bool refuse(const char *function, const char *problem, const char *name) {
    PyErr_Format(PyExc_TypeError, "%s() %s argument '%s'", function, problem, name);
    return false;
}

bool order_arguments(PyObject **ordered, const char *function, const char *const *names,
                     Py_ssize_t count, PyObject *const *args, Py_ssize_t nargs,
                     PyObject *keywords) {
    if (nargs > count) {
        PyErr_Format(PyExc_TypeError, "%s() takes %zd arguments, not %zd", function, count, nargs);
        return false;
    }
    for (Py_ssize_t i = 0; i < count; i++)
        ordered[i] = i < nargs ? args[i] : NULL;

    for (Py_ssize_t k = 0; keywords && k < PyTuple_Size(keywords); k++) {
        const char *name = PyUnicode_AsUTF8AndSize(PyTuple_GetItem(keywords, k), NULL);
        if (!name)
            return false;
        Py_ssize_t i = 0;
        while (i < count && strcmp(names[i], name))
            i++;
        if (i == count)
            return refuse(function, "got an unexpected keyword", name);
        if (ordered[i])
            return refuse(function, "got multiple values for", name);
        ordered[i] = args[nargs + k];
    }
    for (Py_ssize_t i = 0; i < count; i++)
        if (!ordered[i])
            return refuse(function, "is missing the", names[i]);
    return true;
}

bool check_itemsize(Py_ssize_t size) {
    if (size > 0 && size <= 16 && (size & (size - 1)) == 0)
        return true;
    PyErr_Format(PyExc_ValueError, "an item has 1, 2, 4, 8 or 16 bytes, not %zd", size);
    return false;
}
