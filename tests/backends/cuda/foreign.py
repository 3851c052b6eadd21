"""Plays another library that shares the GPU with us, on the simulator and on real CUDA alike."""

import contextlib
import functools

import numpy as np

from tests.support import cuda_simulator
from tests.support.parts import need_module

seam = need_module("storage_core_gpu.runtime.cupy_api")

SPIN = """
extern "C" __global__ void spin(long long cycles) {
    for (long long start = clock64(); clock64() - start < cycles;) {}
}
"""
SPIN_CYCLES = 400_000_000  # A fifth of a second at 2 GHz.


def runtime():
    return seam.load().runtime


@contextlib.contextmanager
def current_device(index):
    previous = runtime().getDevice()
    runtime().setDevice(index)
    try:
        yield
    finally:
        runtime().setDevice(previous)


def new_stream(device=0):
    class OnItsDevice(seam.load().Stream):
        def __del__(self):
            with current_device(device):
                super().__del__()

    with current_device(device):
        return OnItsDevice(non_blocking=True) if device else seam.load().Stream(non_blocking=True)


@functools.cache
def _spin_kernel(device):
    cuda = seam.load()
    module = cuda.Module()
    module.load(cuda.compiler.compile_using_nvrtc(SPIN)[0])
    return module.get_function("spin")


def delay(stream=None, device=0):
    """Queue slow work on a native stream, so that whatever forgets to wait for it gets ahead."""
    stream = stream or seam.load().Stream.null
    if not cuda_simulator.ON_GPU:
        cuda_simulator.shared().delay(stream, device)
        return
    with current_device(device):
        _spin_kernel(device)((1,), (1,), (np.int64(SPIN_CYCLES),), stream=stream)


def set_slowly(address, nbytes, value, stream):
    delay(stream)
    runtime().memsetAsync(address, value, nbytes, stream.ptr)


def address_of(storage):
    with storage.native(write=False) as view:
        return view.buffer + view.byte_offset


def read(address, nbytes, stream):
    """Return the set of byte values at `address` as `stream` sees them, waiting for no other."""
    host = np.empty(nbytes, np.uint8)
    target, kind = seam.host_address(memoryview(host)), runtime().memcpyDeviceToHost
    runtime().memcpyAsync(target, address, nbytes, kind, stream.ptr)
    stream.synchronize()
    return set(host.tolist())


def upload_like_torch(array, stream, device=0):
    """Start a non-blocking upload to a new Buffer, and keep no reference to its source."""
    target, kind = Buffer(array.nbytes, device=device), runtime().memcpyHostToDevice
    with current_device(device):
        runtime().memcpyAsync(target.address, array.ctypes.data, array.nbytes, kind, stream.ptr)
    return target


class Buffer:
    """Device bytes that are not ours, freed with the object."""

    def __init__(self, nbytes, value=0, device=0):
        self.nbytes, self.device = nbytes, device
        with current_device(device):
            self.address = runtime().malloc(nbytes)
            runtime().memsetAsync(self.address, value, nbytes, 0)
            runtime().streamSynchronize(0)

    def __del__(self):
        with current_device(self.device):
            runtime().free(self.address)

    def copy_from(self, address, stream):
        kind = runtime().memcpyDeviceToDevice
        runtime().memcpyAsync(self.address, address, self.nbytes, kind, stream.ptr)


class Array:
    """Shows a Buffer through the CUDA array interface."""

    def __init__(self, buffer, **fields):
        self.buffer = buffer
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": (buffer.nbytes,),
            "typestr": "|u1",
            "data": (buffer.address, False),
            **fields,
        }


class Stream:
    """Shows a native stream through the CUDA stream protocol only, as torch does."""

    def __init__(self, native, device_index=0):
        self.native, self.device_index = native, device_index

    def __cuda_stream__(self):
        return 0, self.native.ptr
