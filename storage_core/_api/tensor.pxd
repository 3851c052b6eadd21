# The C types of _tensor.py, for the compiled core.

cimport cython
from storage_core._base.indexing cimport as_axes, as_variadic_axes, complete_shape, permute, select
from storage_core._interop.data cimport import_data
from storage_core._memory.view cimport StridedView, packed_view

@cython.locals(kind=type)
cpdef tensor_of(StridedView view, base, requires_grad)

cdef _viewed(tensor, StridedView view)
