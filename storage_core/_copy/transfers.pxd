# The C types of transfers.py, for the compiled core.

cimport cython
from storage_core._device.context cimport DeviceContext
from storage_core._device.streams cimport StreamState
from storage_core._memory.ordering cimport hold_back_native_scopes, note, wait_for
from storage_core._memory.view cimport StridedView

@cython.locals(stream=StreamState)
cpdef bint submit(
    DeviceContext context, StridedView target, StridedView source, function, tuple arguments, int then=*,
    bint is_partial=*
) except -1

cdef _note_step(DeviceContext context, StreamState stream, StridedView target, StridedView source)
