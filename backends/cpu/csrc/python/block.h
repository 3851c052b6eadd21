/* Block, the backend's StorageHandle: host memory that is either ours or adopted.
 *
 * Each view and each running job holds the block. Its memory is given back once it has been freed
 * or dropped and the last hold has ended, so none of them can dangle.
 */
#pragma once

#include "python/native.h"

/* Where there is a GIL, it does the same, and the limited API has no critical sections. */
#ifndef Py_GIL_DISABLED
#undef Py_BEGIN_CRITICAL_SECTION
#undef Py_END_CRITICAL_SECTION
#define Py_BEGIN_CRITICAL_SECTION(object) {
#define Py_END_CRITICAL_SECTION() }
#endif

typedef struct {
    PyObject_HEAD
    char *start;
    Py_ssize_t nbytes;
    PyObject *lender; /* A memoryview that keeps adopted memory alive, or NULL. */
    bool readonly;
    bool freed; /* This and `holds` are used only in a critical section on the block. */
    Py_ssize_t holds;
} Block;

extern PyTypeObject *block_type;

void block_give_back(Block *block);

/* Returns NULL, with a TypeError, for any other object. */
INLINE Block *as_block(PyObject *object) {
    if (Py_IS_TYPE(object, block_type))
        return (Block *)object;
    PyErr_Format(PyExc_TypeError, "expected a block of the cpu backend, not a %R", Py_TYPE(object));
    return NULL;
}

/* Keeps the memory in place until block_release, or raises BufferError. */
INLINE bool block_hold(Block *block, bool write) {
    const char *problem = write && block->readonly ? "the block is read-only" : NULL;
    Py_BEGIN_CRITICAL_SECTION(block);
    if (block->freed)
        problem = "the block has been freed";
    block->holds += !problem;
    Py_END_CRITICAL_SECTION();
    if (problem)
        PyErr_SetString(PyExc_BufferError, problem);
    return !problem;
}

INLINE void block_release(Block *block) {
    bool last;
    Py_BEGIN_CRITICAL_SECTION(block);
    last = --block->holds == 0 && block->freed;
    Py_END_CRITICAL_SECTION();
    if (last)
        block_give_back(block);
}
