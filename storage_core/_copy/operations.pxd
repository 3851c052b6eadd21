# The C types of operations.py, for the compiled core.

cimport cython
from storage_core._base.dtypes cimport check_conversion, size_of
from storage_core._copy.conversion cimport convert
from storage_core._copy.filling cimport repeat
from storage_core._copy.strided cimport copy_strided
from storage_core._copy.transfers cimport submit
from storage_core._placement.access cimport Access
from storage_core._memory.allocation cimport Allocation
from storage_core._placement.allocating cimport allocate
from storage_core._memory.view cimport StridedView, packed_view
from storage_core._device.context cimport DeviceContext

cdef list watchers

@cython.locals(access=Access)
cpdef copy(StridedView target, StridedView source, int flags=*)

@cython.locals(to=DeviceContext, origin=DeviceContext)
cpdef copy_resident(StridedView target, StridedView source, int flags)

@cython.locals(allocation=Allocation, target=StridedView, count=Py_ssize_t)
cpdef StridedView duplicate(StridedView source, DeviceContext context, dtype, int flags=*, DeviceContext pinned_for=*)

@cython.locals(access=Access)
cpdef fill(StridedView target, pattern)
