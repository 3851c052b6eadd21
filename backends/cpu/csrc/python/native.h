/* What the files of the Python module share. */
#pragma once

#include <Python.h>
#include <string.h>

#include "kernels/kernels.h"

/* Some headers from 3.12 on return None without the new reference that 3.11 needs. */
#undef Py_RETURN_NONE
#define Py_RETURN_NONE return Py_NewRef(Py_None)

/* Declares a function that is called with no tuple or dict made for its arguments. */
#define FASTCALL(function)                                                                         \
    PyObject *function(PyObject *self, PyObject *const *args, Py_ssize_t nargs, PyObject *keywords)

/* The middle of such a function's PyMethodDef. */
#define AS_FASTCALL(function) (PyCFunction)(void (*)(void)) function, METH_FASTCALL | METH_KEYWORDS

/* The set that new jobs use. */
extern const Kernels *_Atomic active_kernels;

/* block.c */
int add_block_type(PyObject *module);
PyObject *native_allocate(PyObject *module, PyObject *size);
FASTCALL(native_adopt);
FASTCALL(native_view);
FASTCALL(native_locate);

/* flat.c */
int add_dtypes(PyObject *module);
/* Returns false, with no exception if `name` is merely a dtype that has no kernels. */
bool find_dtype(PyObject *name, Dtype *dtype);
FASTCALL(block_write);
FASTCALL(block_read);
FASTCALL(block_copy_from);
FASTCALL(native_fill);
FASTCALL(native_convert);

/* strided.c */
FASTCALL(native_copy_strided);

/* decode.c */
FASTCALL(native_decode_blocks);
FASTCALL(native_decode_scaled);

/* batch.c */
FASTCALL(native_copy_batch);
