# The C types of exportable.py, for the compiled core.

cimport cython
from storage_core._interop.arrays cimport to_array
from storage_core._memory.view cimport StridedView

cdef class Exportable:
    cdef object __weakref__
    cdef public StridedView _view
    cdef public object _counter
