# The C types of view.py, for the compiled core.

cimport cython
from storage_core._memory.allocation cimport Allocation
from storage_core._base.dtypes cimport size_of
from storage_core._base.layout cimport c_strides
from storage_core._memory.block cimport flag

@cython.final
cdef class StridedView:
    cdef readonly Allocation allocation
    cdef readonly object dtype
    cdef readonly tuple lengths, strides
    cdef readonly Py_ssize_t start, low, high, nbytes
    cdef readonly int itemsize
    cdef readonly flag is_contiguous, readonly

    cpdef tuple get_shape(self)
    cpdef StridedView at(self, Py_ssize_t offset, tuple shape, tuple strides)

    @cython.locals(mine=Allocation, theirs=Allocation)
    cpdef distance_from(self, StridedView other)

    cpdef require_values(self)
    cpdef require_writable(self)

@cython.locals(view=StridedView, itemsize=int, nbytes=Py_ssize_t)
cpdef StridedView flat_view(Allocation allocation, Py_ssize_t start, Py_ssize_t count, dtype, bint readonly)

@cython.locals(view=StridedView)
cpdef StridedView packed_view(Allocation allocation, Py_ssize_t start, Py_ssize_t count, dtype, tuple shape, bint readonly)

@cython.locals(
    view=StridedView, itemsize=int, is_contiguous=bint, axis=Py_ssize_t, length=Py_ssize_t,
    stride=Py_ssize_t, count=Py_ssize_t, below=Py_ssize_t, above=Py_ssize_t,
)
cpdef StridedView strided_view(Allocation allocation, Py_ssize_t start, dtype, tuple shape, tuple strides, bint readonly)

cpdef bint ranges_overlap(StridedView first, StridedView second) except -1

cpdef tuple simplified(StridedView target, StridedView source)
