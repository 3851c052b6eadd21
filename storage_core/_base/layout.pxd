# The C types of layout.py, for the compiled core.

cimport cython

@cython.locals(axis=Py_ssize_t, strides=list)
cpdef tuple c_strides(tuple shape)

@cython.locals(axis=Py_ssize_t, axes=list, lengths=list, steps=list, other_steps=list)
cpdef tuple simplify_pair(tuple shape, tuple strides, tuple others)
