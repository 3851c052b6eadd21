# The C types of context.py, for the compiled core.

cimport cython
from storage_core._device.streams cimport StreamState

@cython.final
cdef class DeviceContext:
    cdef dict __dict__
    cdef public object device, events_with_memory
    cdef public object host_memory, adoption, fill, convert, convertible, strided_copy
    cdef public StreamState default_stream, all_streams
    cdef public bint is_host, is_meta, inherited, has_many_streams

    cdef _call(self, function, tuple arguments)
    cpdef apply(self, function, tuple arguments)
    cpdef call_with_user_input(self, function, tuple arguments)
    cpdef require_usable(self)

    @cython.locals(stream=StreamState)
    cpdef StreamState current_stream(self)
