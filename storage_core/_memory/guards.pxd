# The C types of guards.py, for the compiled core.

cimport cython
from storage_core._base.locks cimport Lock
from storage_core._memory.allocation cimport Allocation
from storage_core._memory.view cimport StridedView
from storage_core._device.streams cimport StreamState

cdef Lock lock
cdef object _local, _last_number
cdef long long _last_state

cdef extern from "Python.h":
    ctypedef struct PyThreadState
    PyThreadState *PyThreadState_Get()
    long long PyThreadState_GetID(PyThreadState *state)  # Never 0, and never used again.

@cython.locals(state=cython.longlong)
cdef _this_thread()

cdef class GuardSet:
    cdef public tuple reads, writes, views, leases
    cdef public object thread, task, wakeup, since, yields_until
    cdef public StreamState stream
    cdef public bint is_held, is_users, is_optional

    cpdef acquire(self, timeout)
    cpdef release(self)

    @cython.locals(view=StridedView, alone=tuple)
    cdef bint _take_if_alone(self) except -1

    @cython.locals(view=StridedView, allocation=Allocation, guards=tuple)
    cdef _leave(self)

cpdef current_task()
