# The C types of locks.py, for the compiled core.

cimport cython

cdef extern from "pythread.h":
    unsigned long _thread_id "PyThread_get_thread_ident" ()

@cython.final
cdef class Lock:
    cdef Py_ssize_t depth
    cdef unsigned long owner

    @cython.locals(thread=cython.ulong)
    cpdef acquire(self)

    cpdef release(self)
