# The C types of block.py, for the compiled core.

cimport cython
from storage_core._runtime.context cimport DeviceContext
from storage_core._runtime.streams cimport StreamState

@cython.final
cdef class Block:
    cdef public object handle, owner, address
    cdef public dict arrays, pending
    cdef public DeviceContext pinned_for
    cdef public StreamState stream
    cdef public Py_ssize_t size, counted, age
    cdef public int prune_at
    cdef public bint external, exported
