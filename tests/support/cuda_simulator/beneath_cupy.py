"""Puts the simulator beneath real CuPy, so that our calls and CuPy's own code really run.

CuPy 14.3 takes CUDA's C functions from capsules in `cuda.bindings`. Those are private, absent
before 14.3, and read once: call `install` in a new process, before CuPy is imported. NVRTC is the
real one, but what runs is the host build of the same kernels.
"""

import ctypes
import importlib
import sys
import traceback
from ctypes import c_char_p, c_int, c_size_t, c_uint, c_void_p

import numpy as np

from tests.support.cuda_simulator import kernels
from tests.support.cuda_simulator.errors import UNKNOWN, CudaError
from tests.support.cuda_simulator.memory import FIRST_DEVICE_ADDRESS
from tests.support.cuda_simulator.simulator import shared

TOTAL_MEMORY_OFFSET = 288  # in cudaDeviceProp, after the name and the identifiers

_callbacks = []


def install():
    assert "cupy" not in sys.modules
    simulator = shared()
    _connect_runtime(simulator)
    _connect_driver(simulator)
    return simulator


def _connect(name, function, *parameters, result=None):
    """Make the C function `name` call `function`. A `result` goes out through a first argument."""

    def entry(*arguments):
        arguments = [argument or 0 for argument in arguments]
        try:
            if result:
                result.from_address(arguments[0]).value = function(*arguments[1:])
            else:
                function(*arguments)
        except CudaError as error:
            return error.status
        except Exception:
            traceback.print_exc()
            return UNKNOWN
        return 0

    callback = ctypes.CFUNCTYPE(c_int, *([c_void_p] if result else []), *parameters)(entry)
    _callbacks.append(callback)
    module = "cyruntime" if name.startswith("cuda") else "cydriver"
    capsule = importlib.import_module(f"cuda.bindings.{module}").__pyx_capi__[name]
    ctypes.pythonapi.PyCapsule_SetPointer(ctypes.py_object(capsule), callback)


def _connect_runtime(simulator):
    runtime, pointer = simulator.runtime, c_void_p

    def properties(out, device):
        known = runtime.getDeviceProperties(device)
        ctypes.memmove(out, known["name"] + b"\0", len(known["name"]) + 1)
        c_size_t.from_address(out + TOTAL_MEMORY_OFFSET).value = known["totalGlobalMem"]

    def attributes(out, address):
        known = runtime.pointerGetAttributes(address)
        (c_int * 2).from_address(out)[:] = known.type, known.device

    def copy(target, source, nbytes, kind, stream):
        # CuPy itself leaves the kind to CUDA, which tells it from the addresses.
        if kind == 4:
            kind = (target >= FIRST_DEVICE_ADDRESS) + 2 * (source >= FIRST_DEVICE_ADDRESS)
        if (host := min(target, source)) < FIRST_DEVICE_ADDRESS:
            simulator.memory.lend(
                np.ctypeslib.as_array((ctypes.c_ubyte * nbytes).from_address(host))
            )
        runtime.memcpyAsync(target, source, nbytes, kind, stream)

    def ignore(*arguments):
        return 0

    _connect("cudaGetLastError", ignore)
    _connect("cudaMemGetInfo", ignore)
    _connect("cudaGetDeviceCount", runtime.getDeviceCount, result=c_int)
    _connect("cudaGetDeviceProperties", properties, pointer, c_int)
    _connect("cudaDeviceGetAttribute", runtime.deviceGetAttribute, c_int, c_int, result=c_int)
    _connect("cudaGetDevice", runtime.getDevice, result=c_int)
    _connect("cudaSetDevice", runtime.setDevice, c_int)
    _connect("cudaDeviceSynchronize", runtime.deviceSynchronize)
    _connect("cudaDeviceCanAccessPeer", runtime.deviceCanAccessPeer, c_int, c_int, result=c_int)
    _connect("cudaDeviceEnablePeerAccess", runtime.deviceEnablePeerAccess, c_int)
    _connect("cudaMalloc", runtime.malloc, c_size_t, result=pointer)
    _connect("cudaFree", runtime.free, pointer)
    _connect("cudaMallocAsync", runtime.mallocAsync, c_size_t, pointer, result=pointer)
    _connect("cudaFreeAsync", runtime.freeAsync, pointer, pointer)
    _connect("cudaHostAlloc", runtime.hostAlloc, c_size_t, c_uint, result=pointer)
    _connect("cudaFreeHost", runtime.freeHost, pointer)
    _connect("cudaPointerGetAttributes", attributes, pointer, pointer)
    _connect("cudaMemcpyAsync", copy, pointer, pointer, c_size_t, c_int, pointer)
    _connect(
        "cudaMemcpyPeerAsync",
        runtime.memcpyPeerAsync,
        *(pointer, c_int, pointer, c_int, c_size_t, pointer),
    )
    _connect("cudaMemsetAsync", runtime.memsetAsync, pointer, c_int, c_size_t, pointer)
    _connect("cudaStreamCreateWithPriority", runtime.streamCreateWithFlags, c_uint, result=pointer)
    _connect("cudaStreamDestroy", runtime.streamDestroy, pointer)
    _connect(
        "cudaStreamIsCapturing", lambda stream, out: ctypes.memset(out, 0, 4), pointer, pointer
    )
    _connect("cudaStreamSynchronize", runtime.streamSynchronize, pointer)
    _connect("cudaStreamWaitEvent", runtime.streamWaitEvent, pointer, pointer)
    _connect("cudaEventCreateWithFlags", runtime.eventCreateWithFlags, c_uint, result=pointer)
    _connect("cudaEventDestroy", runtime.events.pop, pointer)
    _connect("cudaEventRecord", runtime.eventRecord, pointer, pointer)
    _connect(
        "cudaEventQuery", lambda event: runtime.check_status(runtime.eventQuery(event)), pointer
    )
    _connect("cudaEventSynchronize", runtime.eventSynchronize, pointer)


def _connect_driver(simulator):
    driver, pointer = simulator.driver, c_void_p
    handles = [None]

    def load_module(image):
        assert ctypes.string_at(image, 4) == b"\x7fELF", "NVRTC should have made a cubin"
        # A cubin cannot run here, so take the text that the caller made it from.
        caller = next(f for f, _ in traceback.walk_stack(None) if "text" in f.f_locals)
        handles.append(simulator.Module())
        handles[-1].load(caller.f_locals["text"].encode())
        return len(handles) - 1

    def get_function(module, name):
        handles[module].get_function(name.decode())
        return module

    def launch(function, blocks, _y, _z, threads, _ty, _tz, _shared, stream, parameters):
        module = handles[function]
        buffers, plan_size = kernels.signature(module.library)
        *addresses, plan = (pointer * (buffers + 1)).from_address(parameters)
        arguments = [np.uint64(ctypes.c_uint64.from_address(at).value) for at in addresses]
        arguments.append(np.frombuffer(ctypes.string_at(plan, plan_size), f"V{plan_size}"))
        module.launch((blocks,), (threads,), arguments, stream)

    def stream_context(stream, out):
        pointer.from_address(out).value = driver.streamGetCtx(stream)

    def describe_error(status, out):
        c_char_p.from_address(out).value = b"simulated driver error"

    _connect("cuGetErrorName", describe_error, c_int, pointer)
    _connect("cuGetErrorString", describe_error, c_int, pointer)
    _connect("cuStreamGetCtx", stream_context, pointer, pointer)
    _connect("cuCtxGetCurrent", driver.ctxGetCurrent, result=pointer)
    _connect("cuCtxSetCurrent", driver.ctxSetCurrent, pointer)
    _connect("cuCtxGetDevice", driver.ctxGetDevice, result=c_int)
    _connect("cuModuleLoadData", load_module, pointer, result=pointer)
    _connect("cuModuleUnload", lambda module: None, pointer)
    _connect("cuModuleGetFunction", get_function, pointer, c_char_p, result=pointer)
    _connect("cuLaunchKernel", launch, pointer, *[c_uint] * 7, pointer, pointer)
