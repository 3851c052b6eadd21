# The C types of dlpack.py, for the compiled core.

cimport cython
from storage_core._device.context cimport DeviceContext
from storage_core._memory.allocation cimport Allocation
from storage_core._memory.view cimport StridedView

@cython.locals(origin=DeviceContext, context=DeviceContext)
cpdef export(StridedView view, stream, max_version, dl_device, copy)

cdef tuple _pair(value, what)
cdef DeviceContext _destination(DeviceContext origin, dl_device)
cdef _obstacle(StridedView view, DeviceContext context, versioned)

@cython.locals(allocation=Allocation)
cdef _capsule(StridedView view, consumer, versioned, copied)
