# The C types of streams.py, for the compiled core.

cimport cython

@cython.final
cdef class StreamState:
    cdef object __weakref__
    cdef public object owner, handle, native, wrapped
    cdef public StreamEvent open_event
    cdef public Py_ssize_t reached, stalled_at, failed_at

@cython.final
cdef class StreamEvent:
    cdef object __weakref__
    cdef public StreamState stream, awaited_by
    cdef public object handle, kept
    cdef public Py_ssize_t number
    cdef public bint finished, failed
