# The C types of room.py, for the compiled core. Compiled, it also cannot lose a block to Ctrl-C.

from storage_core._memory.pool cimport Pool
from storage_core._placement.tiers cimport Tier
