# The C types of allocating.py, for the compiled core.

cimport cython
from storage_core._device.context cimport DeviceContext
from storage_core._memory.allocation cimport Allocation, from_pool

@cython.locals(allocation=Allocation, live=dict)
cpdef Allocation allocate(DeviceContext context, nbytes)

cpdef Allocation allocate_scratch(DeviceContext context, nbytes)
