# The C types of dtypes.py, for the compiled core.

cdef dict _names, _packers, _resolved

cpdef resolve(spec)
cpdef name_of(dtype)
cpdef check_conversion(source, target)
cpdef pattern_of(value, dtype)
