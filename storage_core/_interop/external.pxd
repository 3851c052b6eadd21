# The C types of external.py, for the compiled core.

from storage_core._base.dtypes cimport is_extended
from storage_core._memory.allocation cimport adopt
from storage_core._placement.devices cimport host_context
from storage_core._memory.view cimport StridedView, packed_view, strided_view

cpdef tuple wrap_array(array)
cdef memoryview _flat_bytes(array, dtype)
