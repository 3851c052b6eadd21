# The C types of strided.py, for the compiled core.

cimport cython
from storage_core._copy.transfers cimport submit
from storage_core._memory.view cimport StridedView, packed_view, simplified
from storage_core._device.context cimport DeviceContext

@cython.locals(to=DeviceContext, origin=DeviceContext)
cpdef copy_strided(StridedView target, StridedView source, int flags)

@cython.locals(context=DeviceContext)
cdef bint _copy_on_device(StridedView target, StridedView source) except -1
