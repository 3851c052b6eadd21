/* The module storage_core_cpu._native, and its two process-wide settings. */
#include "python/native.h"
#include "system/pool.h"

const Kernels *_Atomic active_kernels;

/* Returns the set with this name, or the fastest if `name` is NULL, among those that can run. */
static const Kernels *find_kernels(const char *name) {
    for (const Kernels *const *set = kernel_sets; *set; set++)
        if (can_run(*set) && (!name || strcmp((*set)->name, name) == 0))
            return *set;
    return NULL;
}

static PyObject *list_kernel_sets(PyObject *module, PyObject *unused) {
    PyObject *names = PyList_New(0);
    for (const Kernels *const *set = kernel_sets; names && *set; set++) {
        if (!can_run(*set))
            continue;
        PyObject *name = PyUnicode_FromString((*set)->name);
        if (!name || PyList_Append(names, name) < 0)
            Py_CLEAR(names);
        Py_XDECREF(name);
    }
    return names;
}

static PyObject *use_kernels(PyObject *module, PyObject *args) {
    const char *name;
    if (!PyArg_ParseTuple(args, "s:use_kernels", &name))
        return NULL;
    const Kernels *kernels = find_kernels(name);
    if (!kernels)
        return PyErr_Format(PyExc_ValueError, "this processor has no kernel set '%s'", name);
    active_kernels = kernels;
    Py_RETURN_NONE;
}

static PyObject *set_threads(PyObject *module, PyObject *args) {
    Py_ssize_t count;
    if (!PyArg_ParseTuple(args, "n:set_threads", &count))
        return NULL;
    if (count < 1 || count > POOL_MAX_THREADS)
        return PyErr_Format(PyExc_ValueError, "a job can use 1 to %d threads, not %zd",
                            POOL_MAX_THREADS, count);
    pool_set_threads((size_t)count);
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"allocate", native_allocate, METH_O, "Make a Block of uninitialised, 64-byte aligned memory."},
    {"adopt", AS_FASTCALL(native_adopt), "Make a Block of the first bytes of a contiguous buffer."},
    {"view", AS_FASTCALL(native_view), "Return a flat memoryview of a Block's bytes."},
    {"locate", AS_FASTCALL(native_locate), "Return the address space, None, and the address."},
    {"fill", AS_FASTCALL(native_fill), "Repeat a pattern over a range."},
    {"convert", AS_FASTCALL(native_convert), "Convert elements, or return NotImplemented."},
    {"copy_strided", AS_FASTCALL(native_copy_strided), "Copy between two strided layouts."},
    {"copy_batch", AS_FASTCALL(native_copy_batch), "Copy many pieces of one size."},
    {"decode_blocks", AS_FASTCALL(native_decode_blocks), "Decode GGUF's blocks to floats."},
    {"decode_scaled", AS_FASTCALL(native_decode_scaled), "Multiply codes by a grid of scales."},
    {"set_threads", set_threads, METH_VARARGS, "Set how many threads may share one job."},
    {"kernel_sets", list_kernel_sets, METH_NOARGS, "Name the sets that run here, default first."},
    {"use_kernels", use_kernels, METH_VARARGS, "Make later jobs use the named kernel set."},
    {NULL},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "storage_core_cpu._native",
    .m_doc = "Host memory, and threaded SIMD kernels that work on it.",
    .m_size = -1,
    .m_methods = functions,
};

PyMODINIT_FUNC PyInit__native(void) {
    active_kernels = find_kernels(NULL);
    PyObject *module = PyModule_Create(&definition);
    if (module && (add_block_type(module) < 0 || add_dtypes(module) < 0 ||
                   PyModule_AddIntConstant(module, "MAX_THREADS", POOL_MAX_THREADS) < 0))
        Py_CLEAR(module);
#ifdef Py_GIL_DISABLED
    if (module && PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED) < 0)
        Py_CLEAR(module);
#endif
    return module;
}
