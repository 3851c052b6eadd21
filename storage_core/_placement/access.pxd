# The C types of access.py, for the compiled core.

cimport cython
from storage_core._memory.block cimport Block
from storage_core._memory.guards cimport GuardSet, current_task
from storage_core._memory.ordering cimport hold_back_native_scopes, note, wait_for
from storage_core._placement.returning cimport use
from storage_core._placement.spilling cimport is_spilled
from storage_core._memory.view cimport StridedView
from storage_core._device.context cimport DeviceContext
from storage_core._device.streams cimport StreamState

@cython.final
cdef class Access(GuardSet):
    @cython.locals(view=StridedView, block=Block, is_tracked=bint)
    cpdef begin(self, timeout=*, bint bring_back=*)

    @cython.locals(view=StridedView)
    cpdef begin_for_user(self, StreamState stream, timeout=*)

    @cython.locals(view=StridedView, stream=StreamState)
    cpdef end(self)

cdef _record_after_kernels(DeviceContext context, StreamState stream, tuple views)

@cython.locals(view=StridedView, context=DeviceContext)
cdef _record_after_copies(tuple views)
