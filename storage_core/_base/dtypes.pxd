# The C types of dtypes.py, for the compiled core.

cimport cython

cdef dict _names, _packers, _resolved
cdef tuple _last_size

cpdef resolve(spec)
cpdef name_of(dtype)
cpdef bint is_extended(dtype) except -1
cpdef check_conversion(source, target)
cpdef pattern_of(value, dtype)

@cython.locals(last=tuple)
cpdef int size_of(dtype) except -1
