"""The plugin's handles and capabilities, used as the core uses them."""

import functools

import numpy as np

from storage_core.backend import StridedCopy
from tests.support.parts import need_module

plugin = need_module("storage_core_wgpu")


@functools.cache
def backend():
    return plugin.WgpuBackend()


def kernels():
    return backend().capability(0, StridedCopy)


def upload(array):
    handle = backend().allocate(0, array.nbytes)
    handle.write(0, memoryview(array.view("uint8")), None)
    return handle


def download(handle, nbytes, offset=0):
    result = np.empty(nbytes, "uint8")
    handle.read(offset, memoryview(result), None)
    return result


def noise(nbytes, seed=0):
    return np.random.default_rng(seed).integers(256, size=nbytes, dtype="uint8")
