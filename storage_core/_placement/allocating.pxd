# The C types of allocating.py, for the compiled core.

cimport cython
from storage_core._device.context cimport DeviceContext
from storage_core._memory.allocation cimport Allocation, from_pool
from storage_core._memory.block cimport Block
from storage_core._memory.pool cimport Pool
from storage_core._placement.room cimport take_block
from storage_core._placement.tiers cimport Tier

cdef dict _tiers
cdef list _watchers
cdef Py_ssize_t _UNLIMITED

@cython.locals(allocation=Allocation, tier=Tier)
cpdef Allocation allocate(DeviceContext context, nbytes, DeviceContext pinned_for=*)

cpdef Allocation allocate_scratch(DeviceContext context, nbytes, DeviceContext pinned_for=*)

@cython.locals(allocation=Allocation, pinned_pool=Pool)
cdef Allocation _allocate(DeviceContext context, Tier tier, nbytes, DeviceContext pinned_for)

@cython.locals(size=Py_ssize_t, block=Block)
cpdef Allocation from_tier(DeviceContext context, Tier tier, Pool pool, nbytes)
