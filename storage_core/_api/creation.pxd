# The C types of _creation.py, for the compiled core.

cimport cython
from storage_core._base.dtypes cimport resolve, size_of
from storage_core._copy.operations cimport duplicate, fill
from storage_core._interop.data cimport import_data
from storage_core._memory.allocation cimport Allocation
from storage_core._placement.allocating cimport allocate
from storage_core._placement.devices cimport get_context
from storage_core._memory.view cimport StridedView, packed_view
from storage_core._device.context cimport DeviceContext
from storage_core._api.storage cimport storage_of
from storage_core._api.tensor cimport tensor_of

@cython.locals(context=DeviceContext, allocation=Allocation)
cdef StridedView _allocate(n, dtype, device, pinned_for)

cdef _wrap(n, StridedView view)
cdef StridedView _filled(StridedView view, pattern)

@cython.locals(view=StridedView, context=DeviceContext, origin=DeviceContext, must_share=bint, to_host=bint)
cdef StridedView _obtain(data, dtype, device, copy, bint flat, int flags, bint gradient, bint array_method)
