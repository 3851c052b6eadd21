# The C types of _array.py, for the compiled core.

from storage_core._base.dtypes cimport pattern_of, resolve
from storage_core._copy.operations cimport duplicate, fill
from storage_core._interop.exportable cimport Exportable
from storage_core._placement.devices cimport get_context
from storage_core._memory.view cimport StridedView
