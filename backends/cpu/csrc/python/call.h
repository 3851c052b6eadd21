/* The steps around every job: hold both ends, check their ranges, and let other threads run.
 *
 * Every range is checked here, since the jobs trust theirs.
 */
#pragma once

#include "python/block.h"

/* A job on fewer bytes ends sooner than the GIL could change hands. */
enum { RELEASE_GIL_FROM = 32 << 10 };

/* Memory that stays alive and in place: a Block's, or any other object's buffer. */
typedef struct {
    char *start;
    Py_ssize_t nbytes;
    Block *block;
    Py_buffer *view;
} Operand;

typedef struct {
    Operand target, source;
    const Kernels *kernels;
    PyThreadState *thread;
} Call;

INLINE bool hold_block(Operand *operand, PyObject *object, bool write) {
    Block *block = as_block(object);
    if (!block || !block_hold(block, write))
        return false;
    *operand = (Operand){block->start, block->nbytes, .block = block};
    return true;
}

/* `view` is room for the buffer's description, which must last until `finish`. */
INLINE bool hold_buffer(Operand *operand, PyObject *object, bool write, Py_buffer *view) {
    if (PyObject_GetBuffer(object, view, write ? PyBUF_WRITABLE : PyBUF_SIMPLE) < 0)
        return false;
    *operand = (Operand){view->buf, view->len, .view = view};
    return true;
}

INLINE bool hold_blocks(Call *call, PyObject *target, PyObject *source) {
    return hold_block(&call->target, target, true) && hold_block(&call->source, source, false);
}

INLINE void release(Operand *operand) {
    if (operand->block)
        block_release(operand->block);
    else if (operand->view)
        PyBuffer_Release(operand->view);
}

INLINE bool check_range(const Operand *operand, Py_ssize_t offset, Py_ssize_t nbytes) {
    if (offset >= 0 && nbytes > 0 && nbytes <= operand->nbytes - offset)
        return true;
    PyErr_Format(PyExc_IndexError, "%zd bytes at offset %zd are not a range within %zd bytes",
                 nbytes, offset, operand->nbytes);
    return false;
}

INLINE const Kernels *begin(Call *call, Py_ssize_t nbytes) {
    call->kernels = active_kernels;
    if (nbytes >= RELEASE_GIL_FROM)
        call->thread = PyEval_SaveThread();
    return call->kernels;
}

/* Returns None if the job was begun, and passes the exception on if it was not. */
INLINE PyObject *finish(Call *call) {
    if (call->thread)
        PyEval_RestoreThread(call->thread);
    release(&call->target);
    release(&call->source);
    return call->kernels ? Py_NewRef(Py_None) : NULL;
}
