# The C types of arrays.py, for the compiled core.

cimport cython
from storage_core._memory.allocation cimport Allocation
from storage_core._memory.block cimport Block
from storage_core._memory.view cimport StridedView

@cython.locals(allocation=Allocation, block=Block)
cpdef to_array(StridedView view)
