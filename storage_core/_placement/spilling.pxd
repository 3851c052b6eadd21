# The C types of spilling.py, for the compiled core.

from storage_core._memory.allocation cimport Allocation, Residency, empty_block
from storage_core._memory.view cimport flat_view

cpdef bint is_spilled(Allocation allocation) except -1
cpdef Residency track(Allocation allocation)
cpdef obstacle_to(Allocation allocation)
