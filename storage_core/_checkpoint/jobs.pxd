# The C types of jobs.py, for the compiled core.

cimport cython
from storage_core._memory.allocation cimport Allocation
from storage_core._memory.view cimport StridedView

@cython.locals(target=StridedView, allocation=Allocation, is_alone=bint)
cpdef is_one_read(list jobs)

cpdef lies_ready(entry, dtype)
