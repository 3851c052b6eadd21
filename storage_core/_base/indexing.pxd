# The C types of indexing.py, for the compiled core.

cimport cython

cpdef tuple as_axes(values, what)
cpdef tuple as_variadic_axes(tuple values, what)
cpdef tuple clamp(slice key, length)

@cython.locals(items=tuple, lengths=tuple, steps=tuple, axis=Py_ssize_t)
cpdef tuple select(tuple shape, tuple strides, key)

@cython.locals(lengths=tuple, steps=tuple, unused=list)
cpdef tuple permute(tuple shape, tuple strides, tuple axes)

cpdef tuple complete_shape(tuple wanted, tuple shape, size)
