#include "python/block.h"

#include "python/arguments.h"
#include "system/pages.h"

#include <structmember.h>

PyTypeObject *block_type;

void block_give_back(Block *block) {
    char *start = block->start;
    block->start = NULL;
    if (block->lender)
        Py_CLEAR(block->lender);
    else if (start)
        pages_free(start, (size_t)block->nbytes);
}

static Block *new_block(Py_ssize_t nbytes) {
    if (nbytes < 0) {
        PyErr_Format(PyExc_ValueError, "a block cannot have %zd bytes", nbytes);
        return NULL;
    }
    Block *block = (Block *)PyType_GenericAlloc(block_type, 0);
    if (block)
        block->nbytes = nbytes;
    return block;
}

PyObject *native_allocate(PyObject *module, PyObject *size) {
    Py_ssize_t nbytes = PyNumber_AsSsize_t(size, NULL); /* Clamps what no machine could hold. */
    Block *block = nbytes == -1 && PyErr_Occurred() ? NULL : new_block(nbytes);
    if (!block)
        return NULL;
    block->start = pages_allocate((size_t)nbytes);
    if (!block->start) {
        Py_DECREF(block);
        return PyErr_Format(PyExc_MemoryError, "the system has no room for %S bytes", size);
    }
    return (PyObject *)block;
}

/* Holding a view of our own, not an export of the caller's, leaves the caller free to release it.
 */
static bool borrow_from(Block *block, PyObject *buffer) {
    Py_buffer view;
    block->lender = PyMemoryView_FromObject(buffer);
    if (!block->lender || PyObject_GetBuffer(block->lender, &view, PyBUF_FULL_RO) < 0)
        return false;
    block->start = view.buf;
    block->readonly = view.readonly;
    if (!PyBuffer_IsContiguous(&view, 'C'))
        PyErr_SetString(PyExc_ValueError, "only a contiguous buffer can be adopted");
    else if (view.len < block->nbytes)
        PyErr_Format(PyExc_IndexError, "the buffer has %zd bytes, but %zd are needed", view.len,
                     block->nbytes);
    PyBuffer_Release(&view);
    return !PyErr_Occurred();
}

FASTCALL(native_adopt) {
    PARAMETERS("adopt", "buffer", "nbytes")
    Py_ssize_t nbytes;
    Block *block = read_size(args[1], &nbytes) ? new_block(nbytes) : NULL;
    if (block && !borrow_from(block, args[0]))
        Py_CLEAR(block);
    return (PyObject *)block;
}

static int get_buffer(PyObject *self, Py_buffer *view, int flags) {
    Block *block = (Block *)self;
    view->obj = NULL;
    if (!block_hold(block, flags & PyBUF_WRITABLE))
        return -1;
    if (PyBuffer_FillInfo(view, self, block->start, block->nbytes, block->readonly, flags) == 0)
        return 0;
    block_release(block);
    return -1;
}

static void release_buffer(PyObject *self, Py_buffer *view) {
    block_release((Block *)self);
}

static PyObject *block_free(PyObject *self, PyObject *unused) {
    Block *block = (Block *)self;
    bool unheld;
    Py_BEGIN_CRITICAL_SECTION(block);
    unheld = !block->freed && block->holds == 0;
    block->freed = true;
    Py_END_CRITICAL_SECTION();
    if (unheld)
        block_give_back(block);
    Py_RETURN_NONE;
}

static PyObject *get_native(PyObject *self, void *unused) {
    return PyMemoryView_FromObject(self);
}

static PyObject *get_address(PyObject *self, void *unused) {
    return PyLong_FromVoidPtr(((Block *)self)->start);
}

FASTCALL(native_view) {
    PARAMETERS("view", "handle")
    return as_block(args[0]) ? get_native(args[0], NULL) : NULL;
}

FASTCALL(native_locate) {
    PARAMETERS("locate", "handle")
    PyObject *address = as_block(args[0]) ? get_address(args[0], NULL) : NULL;
    PyObject *location = address ? PyTuple_Pack(2, Py_None, address) : NULL;
    Py_XDECREF(address);
    return location;
}

static int traverse(PyObject *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE(self));
    Py_VISIT(((Block *)self)->lender);
    return 0;
}

static void dealloc(PyObject *self) {
    PyObject_GC_UnTrack(self);
    block_give_back((Block *)self);
    PyObject_GC_Del(self);
    Py_DECREF(block_type);
}

static PyMethodDef methods[] = {
    {"write", AS_FASTCALL(block_write), "Copy all of `source` to `offset`."},
    {"read", AS_FASTCALL(block_read), "Fill all of `target` with the bytes at `offset`."},
    {"copy_from", AS_FASTCALL(block_copy_from), "Copy from a range that does not overlap."},
    {"free", block_free, METH_NOARGS, "Give the memory back as soon as no view of it is left."},
    {NULL},
};

static PyMemberDef members[] = {
    {"nbytes", T_PYSSIZET, offsetof(Block, nbytes), READONLY, "The size in bytes."},
    {NULL},
};

static PyGetSetDef properties[] = {
    {"native", get_native, NULL, "A flat memoryview of the bytes.", NULL},
    {"address", get_address, NULL, "The address of the first byte.", NULL},
    {NULL},
};

static PyType_Slot slots[] = {
    {Py_tp_doc, "Host memory, from `allocate` or `adopt`."},
    {Py_tp_methods, methods},
    {Py_tp_members, members},
    {Py_tp_getset, properties},
    {Py_tp_traverse, traverse},
    {Py_tp_dealloc, dealloc},
    {Py_bf_getbuffer, get_buffer},
    {Py_bf_releasebuffer, release_buffer},
    {0, NULL},
};

static PyType_Spec spec = {
    .name = "storage_core_cpu._native.Block",
    .basicsize = sizeof(Block),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_IMMUTABLETYPE |
             Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .slots = slots,
};

int add_block_type(PyObject *module) {
    block_type = (PyTypeObject *)PyType_FromSpec(&spec);
    return block_type ? PyModule_AddType(module, block_type) : -1;
}
