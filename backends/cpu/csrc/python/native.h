/* What the files of the Python module share. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <string.h>

#include "kernels/kernels.h"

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
