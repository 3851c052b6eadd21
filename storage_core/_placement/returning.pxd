# The C types of returning.py, for the compiled core.

cimport cython
from storage_core._memory.allocation cimport Allocation, Residency
from storage_core._placement.tiers cimport Tier

@cython.locals(residency=Residency, tier=Tier)
cpdef bint use(Allocation allocation, bint write, fill=*) except -1
