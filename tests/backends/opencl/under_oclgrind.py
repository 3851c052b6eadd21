"""Runs every kernel on blocks of exactly the right size, where any stray access is out of bounds.

It calls the backend itself, because the core's pool rounds blocks up.
"""

import itertools

import ml_dtypes
import numpy as np
from storage_core_opencl import OpenCLBackend

from storage_core.backend import Convert, Gather, Streams

FLOATS = [np.dtype(np.float32), np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)]
SKIP = 3  # Elements of each block that lie before the window.

backend = OpenCLBackend()
assert backend.devices()[0].name == "Oclgrind Simulator"
stream = backend.capability(0, Streams).default()


def block_ending_with(array):
    block = backend.allocate(0, SKIP * array.itemsize + array.nbytes)
    block.write(SKIP * array.itemsize, memoryview(array.tobytes()), stream)
    return block, SKIP * array.itemsize


def ends_with(block, array):
    tail = bytearray(array.nbytes)
    block.read(block.nbytes - array.nbytes, memoryview(tail), stream)
    stream.synchronize()
    return tail == array.tobytes()


def convert(values, dtype, excess=0):
    target, offset = block_ending_with(np.zeros(len(values), dtype))
    source, source_offset = block_ending_with(values)
    count = len(values) + excess
    backend.capability(0, Convert).convert(
        target, offset, dtype.name, source, source_offset, values.dtype.name, count, stream
    )
    assert ends_with(target, values.astype(dtype))


def gather(view):
    target, offset = block_ending_with(np.zeros(view.shape, view.dtype))
    source, start = block_ending_with(view.base)
    first = start + view.ctypes.data - view.base.ctypes.data
    strides = tuple(stride // view.itemsize for stride in view.strides)
    backend.capability(0, Gather).gather(
        target, offset, source, first, view.itemsize, view.shape, strides, stream
    )
    assert ends_with(target, view)


def run_every_kernel():
    for (source, target), count in itertools.product(itertools.permutations(FLOATS, 2), [1, 257]):
        convert(np.geomspace(1e-9, 6e4, count).astype(source), target)
    for dtype in ["uint8", "uint16", "uint32", "uint64", "complex128"]:
        flat = np.arange(385).astype(dtype)
        gather(flat[::-1])
        gather(flat.reshape(5, 7, 11).T[::-2])
        gather(np.broadcast_to(flat, (2, 385)))


def overrun_by_one_element():
    convert(np.ones(5, np.float32), np.dtype(np.float16), excess=1)
