# The C types of block.py, for the compiled core.

cimport cython
from storage_core._device.context cimport DeviceContext
from storage_core._device.streams cimport StreamState

cdef extern from *:
    ctypedef bint flag "char"  # A bool in one byte.

@cython.final
cdef class Block:
    cdef public object handle, owner, address, arrays, lease
    cdef public dict pending
    cdef public DeviceContext pinned_for
    cdef public StreamState stream
    cdef public Py_ssize_t size, requested, age
    cdef public int slack
    cdef public short prune_at
    cdef public flag external, exported, needs_index
