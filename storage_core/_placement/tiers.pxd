# The C types of tiers.py, for the compiled core.

cimport cython
from storage_core._memory.pool cimport Pool
from storage_core._placement.eviction cimport EvictionQueue

@cython.final
cdef class Share:
    cdef readonly object _changes, _nbytes

@cython.final
cdef class Tier:
    cdef dict __dict__
    cdef public Pool pool
    cdef public list pools
    cdef public dict live
    cdef public object back_up
    cdef public EvictionQueue queue
    cdef public Py_ssize_t limit

    @cython.locals(pool=Pool, total=Py_ssize_t)
    cpdef Py_ssize_t in_use(self) except? -1

    @cython.locals(pool=Pool, total=Py_ssize_t)
    cpdef Py_ssize_t reserved(self) except? -1

    cpdef trim(self)
