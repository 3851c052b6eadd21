# The C types of _storage.py, for the compiled core.

cimport cython
from storage_core._copy.operations cimport copy, duplicate
from storage_core._interop.data cimport import_data
from storage_core._interop.exportable cimport Exportable
from storage_core._memory.view cimport StridedView, flat_view

@cython.locals(kind=type, storage=Exportable)
cpdef storage_of(StridedView view)
