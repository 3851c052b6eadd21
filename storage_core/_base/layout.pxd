# The C types of layout.py, for the compiled core.

cimport cython

@cython.locals(axis=Py_ssize_t, strides=tuple)
cpdef tuple c_strides(tuple shape)
