# The C types of room.py, for the compiled core. Compiled, it also cannot lose a block to Ctrl-C.

cimport cython
from storage_core._memory.block cimport Block
from storage_core._memory.pool cimport Pool
from storage_core._placement.tiers cimport Tier

@cython.final
cdef class _Shortage:
    cdef Tier tier
    cdef Pool pool
    cdef list pools
    cdef object size, began, was_in_use, had_changes, nbytes, refusal
    cdef bint has_waited

    cdef in_use(self)

    @cython.locals(pool=Pool)
    cdef changes(self)

    @cython.locals(pool=Pool)
    cdef excess(self)

@cython.locals(shortage=_Shortage)
cpdef Block take_block(Tier tier, Pool pool, nbytes, size)

@cython.locals(shortage=_Shortage)
cpdef bint make_room_quickly(Tier tier, size) except -1
