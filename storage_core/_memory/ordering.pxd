# The C types of ordering.py, for the compiled core.

cimport cython
from storage_core._base.locks cimport Lock
from storage_core._memory.allocation cimport Allocation
from storage_core._memory.block cimport Block
from storage_core._memory.guards cimport GuardSet
from storage_core._memory.view cimport StridedView
from storage_core._device.streams cimport StreamEvent, StreamState

cdef Lock lock

@cython.locals(allocation=Allocation, block=Block)
cpdef wait_for(StreamState stream, StridedView view, bint write, bint replace)

@cython.locals(block=Block, event=StreamEvent, pending=dict, kept=Py_ssize_t)
cpdef note(StreamState stream, StridedView view, bint write, bint keep)

cpdef hold_back_native_scopes(StreamState stream, StridedView view)

@cython.locals(holder=GuardSet)
cdef list _open_native_scopes(StreamState stream, StridedView view)
