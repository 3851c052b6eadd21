# The C types of _tensor.py, for the compiled core.

cimport cython
from storage_core._base.indexing cimport as_axes, as_variadic_axes, complete_shape, permute, select
from storage_core._copy.operations cimport copy as copy_elements
from storage_core._interop.exportable cimport Exportable
from storage_core._interop.data cimport import_data
from storage_core._memory.view cimport StridedView, packed_view

cdef class TensorFields(Exportable):
    cdef public StridedView _base
    cdef public object _storage, _requires_grad

@cython.locals(kind=type, tensor=TensorFields)
cpdef tensor_of(StridedView view, base, requires_grad)

cdef _viewed(TensorFields tensor, StridedView view)
