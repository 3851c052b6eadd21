# The C types of pool.py, for the compiled core.

cimport cython
from storage_core._base.locks cimport Lock
from storage_core._memory.block cimport Block
from storage_core._device.context cimport DeviceContext

@cython.final
cdef class Pool:
    cdef dict __dict__
    cdef public object returned, give_back
    cdef object _next_returned
    cdef public Lock lock
    cdef public Py_ssize_t allocated, cached, slack, peak, hits, misses, clock
    cdef Py_ssize_t _pinned_floor, _floor, _total, _most_cached
    cdef object _largest  # A request, which it is compared with, may exceed any C integer.
    cdef DeviceContext _context
    cdef dict _buckets

    cpdef Py_ssize_t size_for(self, nbytes) except -1
    cpdef Py_ssize_t in_use(self) except? -1
    cpdef Py_ssize_t changes(self) except? -1
    cpdef bint wait_to_reuse(self, size) except -1

    @cython.locals(block=Block)
    cpdef Block create(self, nbytes, size, fits)

    @cython.locals(block=Block, newest=Block)
    cpdef Block reuse(self, Py_ssize_t nbytes, Py_ssize_t size, bint allow_slack)

    @cython.locals(mask=Py_ssize_t, padding=Py_ssize_t, largest=Py_ssize_t)
    cpdef Py_ssize_t size_class(self, Py_ssize_t nbytes) except -1

    @cython.locals(block=Block, size=Py_ssize_t)
    cdef Block _cache_returned(self, Py_ssize_t wanted=*)

    cdef Block _search(self, Py_ssize_t size, Py_ssize_t largest)
    cdef Py_ssize_t _slack_allowed(self, Py_ssize_t size) except? -1

    @cython.locals(bound=Py_ssize_t)
    cdef Py_ssize_t _excess(self) except? -1

cdef bint _is_reusable_on(Block block, stream) except -1
