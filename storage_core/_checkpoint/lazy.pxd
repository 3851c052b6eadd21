# The C types of lazy.py, for the compiled core.

cimport cython

@cython.final
cdef class Stored:
    cdef readonly object entry, dtype, files
    cdef readonly bint is_direct
