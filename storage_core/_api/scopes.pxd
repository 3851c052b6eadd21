# The C types of _scopes.py, for the compiled core.

cimport cython
from storage_core._interop.exportable cimport Exportable
from storage_core._placement.access cimport Access
from storage_core._memory.allocation cimport Allocation
from storage_core._memory.view cimport StridedView
from storage_core._device.streams cimport StreamState

cdef class GuardedScope:
    cdef Access _access
    cdef tuple _reads, _writes
    cdef object _timeout

    @cython.locals(view=StridedView, access=Access)
    cdef _open(self)

    cdef StreamState _choose_stream(self, StridedView first)
    cdef _describe(self, StreamState stream)

cdef class ArrayScope(GuardedScope):
    cdef StreamState _choose_stream(self, StridedView first)
    cdef _describe(self, StreamState stream)

cdef class NativeScope(GuardedScope):
    cdef StreamState _choose_stream(self, StridedView first)
    cdef _describe(self, StreamState stream)

cdef class SingleNativeScope(NativeScope):
    cdef _describe(self, StreamState stream)

cpdef require_launchable(StridedView view, bint strided)

@cython.locals(allocation=Allocation, fields=dict, kind=type)
cdef _native_view(StridedView view, bint write, stream)

@cython.locals(view=StridedView, first=StridedView)
cdef _require_one_device(tuple views)

@cython.locals(view=StridedView, views=list)
cdef tuple _views_of(members, what, bint strided)
