# The C types of guards.py, for the compiled core.

cimport cython
from storage_core._base.locks cimport Lock
from storage_core._memory.allocation cimport Allocation
from storage_core._memory.view cimport StridedView
from storage_core._device.streams cimport StreamState

cdef class GuardSet:
    cdef public tuple reads, writes, views
    cdef public object thread, wakeup, yields_until
    cdef public StreamState stream
    cdef public bint is_held, is_users

    @cython.locals(lock=Lock, view=StridedView)
    cpdef acquire(self, timeout)

    @cython.locals(lock=Lock, view=StridedView, allocation=Allocation, guards=tuple)
    cpdef release(self)
