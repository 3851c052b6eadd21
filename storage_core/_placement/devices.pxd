# The C types of devices.py, for the compiled core.

from storage_core._device.context cimport DeviceContext

cdef dict _by_spelling

cpdef DeviceContext get_context(device)
cpdef DeviceContext host_context()
