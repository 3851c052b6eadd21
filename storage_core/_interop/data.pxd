# The C types of data.py, for the compiled core.

from storage_core._interop.exportable cimport Exportable
from storage_core._interop.external cimport wrap_array

cpdef tuple import_data(data, list_dtype=*, bint share=*, bint to_host=*, bint array_method=*)
