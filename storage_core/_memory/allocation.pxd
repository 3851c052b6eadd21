# The C types of allocation.py, for the compiled core.

cimport cython
from storage_core._memory.block cimport Block
from storage_core._memory.pool cimport Pool
from storage_core._device.context cimport DeviceContext

@cython.final
cdef class Residency:
    cdef public Pool pool
    cdef public object backing, away, copy_of, nbytes, counted
    cdef public bint is_blank, is_fixed, is_wanted
    cdef public Py_ssize_t uses, spills, ticket, interval, last_use, due

@cython.final
cdef class _Token:
    pass

@cython.final
cdef class _Finalizer:
    cdef public Block block
    cdef public Residency residency
    cdef public object give_back

@cython.final
cdef class Allocation:
    cdef object __weakref__
    cdef public DeviceContext context
    cdef public Block block
    cdef public object counter, exports
    cdef public Residency residency
    cdef public tuple guards
    cdef readonly _Finalizer finalizer

    cpdef token(self)
    cpdef export_token(self)
    cpdef memory(self)
    cpdef address(self)

cpdef Block empty_block()

@cython.locals(allocation=Allocation, block=Block)
cpdef Allocation adopt(DeviceContext context, buffer, nbytes, owner)

@cython.locals(allocation=Allocation, finalizer=_Finalizer)
cpdef Allocation from_pool(DeviceContext context, Pool pool, Block block)

@cython.locals(allocation=Allocation)
cdef Allocation _allocation_of(DeviceContext context, Block block)
