/* What the files of the Python module share. */
#pragma once

/* PY_SSIZE_T_CLEAN is left out so that a "#" format fails at once. With the headers of 3.13, which
 * ignore that macro, it would fail only when the wheel reaches an older Python. */
#include <Python.h>
#include <string.h>

#include "kernels/kernels.h"

/* Some headers from 3.12 on return these without the new reference that 3.11 needs. */
#undef Py_RETURN_NONE
#undef Py_RETURN_NOTIMPLEMENTED
#define Py_RETURN_NONE return Py_NewRef(Py_None)
#define Py_RETURN_NOTIMPLEMENTED return Py_NewRef(Py_NotImplemented)

/* The set that new jobs use. Read and written with the GIL held. */
extern const Kernels *active_kernels;

/* block.c */
int add_block_type(PyObject *module);
PyObject *block_allocate(PyObject *module, PyObject *size);
PyObject *block_adopt(PyObject *module, PyObject *args);

/* operations.c */
PyObject *block_write(PyObject *self, PyObject *args, PyObject *keywords);
PyObject *block_read(PyObject *self, PyObject *args, PyObject *keywords);
PyObject *block_copy_from(PyObject *self, PyObject *args, PyObject *keywords);
PyObject *native_fill(PyObject *module, PyObject *args);
PyObject *native_convert(PyObject *module, PyObject *args);
PyObject *native_gather(PyObject *module, PyObject *args);
