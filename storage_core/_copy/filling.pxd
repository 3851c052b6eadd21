# The C types of filling.py, for the compiled core.

cimport cython
from storage_core._copy.transfers cimport submit
from storage_core._memory.view cimport StridedView
from storage_core._device.context cimport DeviceContext

@cython.locals(context=DeviceContext)
cpdef repeat(StridedView target, pattern)
