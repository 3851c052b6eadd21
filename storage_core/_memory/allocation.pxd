# The C types of allocation.py, for the compiled core.

cimport cython
from storage_core._memory.block cimport Block
from storage_core._memory.pool cimport Pool
from storage_core._runtime.context cimport DeviceContext

@cython.final
cdef class _Finalizer:
    cdef Block block
    cdef object returned

@cython.final
cdef class Allocation:
    cdef object __weakref__
    cdef public DeviceContext context
    cdef public Block block
    cdef public object counter
    cdef public tuple guards
    cdef _Finalizer finalizer
    cdef public bint needs_index

    cpdef memory(self)

cpdef hide_from_collector(value)
cpdef Allocation allocate(DeviceContext context, nbytes)

@cython.locals(allocation=Allocation)
cpdef Allocation adopt(DeviceContext context, buffer, nbytes, owner)

@cython.locals(allocation=Allocation, finalizer=_Finalizer)
cdef Allocation _from_pool(DeviceContext context, Pool pool, nbytes)

@cython.locals(allocation=Allocation)
cdef Allocation _allocation_of(DeviceContext context, Block block)
