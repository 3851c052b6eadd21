# The C types of safetensors.py, for the compiled core.

cdef extern from "Python.h":
    void _untrack "PyObject_GC_UnTrack" (object)
