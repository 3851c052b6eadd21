# The C types of eviction.py, for the compiled core.

cimport cython
from storage_core._memory.allocation cimport Allocation, Residency

@cython.final
cdef class EvictionQueue:
    cdef public Py_ssize_t clock, usual_bytes
    cdef Py_ssize_t _sweep_at
    cdef list _earliest, _latest

    cpdef expect_next_use(self, Residency residency)
    cpdef push(self, Allocation allocation, Residency residency, Py_ssize_t due)
