"""Calls the shared kernels as the core would, and compares every byte of the target with NumPy.

Blocks have exactly the size asked for, so a stray access is out of bounds to a checker.
"""

import functools

import ml_dtypes  # noqa: F401  (teaches NumPy the names of its dtypes)
import numpy as np

from storage_core.backend import Convert, Runtime, Streams


def noise(nbytes, seed=0):
    return np.random.default_rng(seed).integers(0, 256, nbytes, np.uint8)


class Rig:
    def __init__(self, backend, kernels=None):
        self.backend = backend
        self.kernels = kernels or backend.capability(0, Convert)
        self.stream = backend.capability(0, Streams).create()
        self._blocks = []

    def close(self):
        self.stream.synchronize()
        while self._blocks:
            self._blocks.pop().free()

    def empty(self, nbytes):
        self._blocks.append(self.backend.allocate(0, nbytes))
        return self._blocks[-1]

    def upload(self, array):
        block = self.empty(array.nbytes)
        block.write(0, memoryview(array.tobytes()), self.stream)
        return block

    def download(self, block, start=0, stop=None):
        result = np.empty((stop or block.nbytes) - start, np.uint8)
        block.read(start, result.data, self.stream)
        self.stream.synchronize()
        return result

    def check_fill(self, offset, count, pattern, after=0):
        expected = noise(offset + count * len(pattern) + after)
        block, nbytes = self.upload(expected), count * len(pattern)
        assert self.kernels.fill(block, offset, nbytes, pattern, self.stream) is None
        expected[offset : offset + nbytes] = list(pattern) * count
        np.testing.assert_array_equal(self.download(block), expected)

    def check_convert(self, values, dtype, skips=(0, 0), after=0):
        """`skips` are the elements before the window in the target, and in the source."""
        dtype, case = np.dtype(dtype), f"{values.dtype} to {dtype}"
        with np.errstate(all="ignore"):
            if dtype.kind in "iu" and "float" in values.dtype.name:
                whole, bounds = np.trunc(values.astype("float64")), np.iinfo(dtype)
                values = values[(whole >= bounds.min) & (whole < float(bounds.max + 1))]
            expected = values.astype(dtype)
        start, source_start = skips[0] * dtype.itemsize, skips[1] * values.itemsize
        before = noise(start + expected.nbytes + after)
        target = self.upload(before)
        source = self.upload(np.concatenate([noise(source_start), values.view("uint8")]))
        ends = target, start, dtype.name, source, source_start, values.dtype.name
        assert self.kernels.convert(*ends, len(values), self.stream) is None, case

        whole, window = self.download(target), slice(start, start + expected.nbytes)
        got, bits = whole[window].view(dtype), f"u{dtype.itemsize}"
        with np.errstate(all="ignore"):
            wrong = (got.view(bits) != expected.view(bits)) & ~(np.isnan(got) & np.isnan(expected))
        assert not wrong.any(), f"{case}: {values[wrong]} gave {got[wrong]}, not {expected[wrong]}"
        whole[window] = before[window]
        np.testing.assert_array_equal(whole, before, case)

    def check_strided(self, itemsize, shape, strides, source_strides, skips=(0, 0)):
        places = _places(itemsize, shape, strides, skips[0])
        source_places = _places(itemsize, shape, source_strides, skips[1])
        expected, data = noise(places.max() + 1), noise(source_places.max() + 1, seed=1)
        target, source = self.upload(expected), self.upload(data)
        outcome = self.kernels.copy_strided(
            *(target, int(places[0]), strides, source, int(source_places[0]), source_strides),
            *(itemsize, shape, self.stream),
        )
        assert outcome is None
        expected[places] = data[source_places]
        np.testing.assert_array_equal(self.download(target), expected)

    def check_batch(self, offsets, source_offsets, nbytes):
        expected, data = noise(max(offsets) + nbytes), noise(max(source_offsets) + nbytes, seed=1)
        target, source = self.upload(expected), self.upload(data)
        table = np.array([offsets, source_offsets], np.int64)
        outcome = self.kernels.copy_batch(target, table[0], source, table[1], nbytes, self.stream)
        table[:] = -1  # It is valid only during the call.
        assert outcome is None
        for offset, source_offset in zip(offsets, source_offsets, strict=True):
            expected[offset : offset + nbytes] = data[source_offset : source_offset + nbytes]
        np.testing.assert_array_equal(self.download(target), expected)


def _places(itemsize, shape, strides, skip):
    """List the bytes of a view in C order, given how many elements lie below its lowest."""
    elements = np.zeros(1, np.int64)
    for length, stride in zip(shape, strides, strict=True):
        elements = (elements[:, None] + np.arange(length) * stride).ravel()
    return ((elements - elements.min() + skip)[:, None] * itemsize + np.arange(itemsize)).ravel()


@functools.cache
def hard_values(dtype):
    """Every value of a narrow dtype. For a wide one, each tie of each narrower, with neighbours."""
    dtype = np.dtype(dtype)
    bits = np.dtype(f"u{dtype.itemsize}")
    if dtype.itemsize <= 2:
        return np.arange(2 if dtype.kind == "b" else 256**dtype.itemsize, dtype=bits).view(dtype)
    width, random = 8 * dtype.itemsize, noise(4096 * dtype.itemsize).view(bits)
    if dtype.kind == "f":
        fraction, bias = np.finfo(dtype).nmant, np.finfo(dtype).maxexp - 1
        exponents = {0, 1, 2 * bias, 2 * bias + 1, *range(max(bias - 152, 0), bias + 128 + 1)}
        starts = [(exponent << fraction, fraction) for exponent in exponents]
    else:
        starts = [(1 << power, power) for power in range(width)]
    # One bit set is a tie that rounds down, two a tie that rounds up, and many a carry.
    centres = {
        start + (run << bit) % (1 << room)
        for start, room in starts
        for bit in range(max(room - 25, 0) if dtype.kind == "f" else 0, room + 1)
        for run in (1, 3, -1, -3)
    }
    edges = np.array(sorted(centres), bits)
    edges = np.concatenate([edges - 1, edges, edges + 1])
    opposite = edges ^ (1 << width - 1) if dtype.kind == "f" else -edges
    return np.concatenate([edges, opposite, random]).view(dtype)


def opencl_rig():
    from storage_core_gpu.kernels import Kernels
    from storage_core_opencl import OpenCLBackend
    from storage_core_opencl.launcher import Launcher

    backend = OpenCLBackend()
    return Rig(backend, Kernels(Launcher(backend.capability(0, Runtime))))
