# The C types of conversion.py, for the compiled core.

cimport cython
from storage_core._base.dtypes cimport name_of
from storage_core._copy.transfers cimport submit
from storage_core._memory.view cimport StridedView
from storage_core._device.context cimport DeviceContext

cpdef convert(StridedView target, StridedView source, int flags=*)

@cython.locals(context=DeviceContext)
cdef bint _convert_on_device(StridedView target, StridedView source) except -1

cdef _kernel_for(DeviceContext context, name, source_name)
