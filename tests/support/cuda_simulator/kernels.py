"""Compiles the plugin's kernels as host C, and checks each launch before it is queued."""

import ctypes
import functools
import math
import os
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from tests.support.cuda_simulator.errors import require

LAUNCHER = Path(__file__).with_name("launcher.c")
FLAGS = ["-std=c11", "-O1", "-Wall", "-Werror", "-fno-strict-aliasing", "-shared", "-fPIC"]


@functools.cache
def build(source):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernels.cu").write_bytes(source)
        library = os.path.join(folder, "kernels.so")
        compiler = os.environ.get("CC", "cc").split()
        subprocess.run([*compiler, *FLAGS, "-I", folder, LAUNCHER, "-o", library], check=True)
        return ctypes.CDLL(library)


class Launch:
    """One call of a kernel: `spans` are the bytes that it may touch, and `run` runs it."""

    def __init__(self, library, name, memory, device, grid, block, arguments):
        (blocks,), (threads,) = grid, block
        require(0 < blocks < 2**31 and 0 < threads <= 1024, f"a grid of {blocks} x {threads}")
        for argument in arguments:
            require(
                isinstance(argument, np.uint64 | np.int64 | np.ndarray) and argument.size == 1,
                f"CuPy would not pass {argument!r} as the kernel expects it",
            )
        self.spans = []
        self._library, self._name, self._memory, self._device = library, name, memory, device
        family = name.partition("_")[0]
        self.run = functools.partial(
            library[f"launch_{family}"],
            library[name],
            blocks,
            threads,
            *getattr(self, f"_{family}")(*arguments),
        )

    def _fill(self, target, nbytes, low, high):
        return self._pointer(target, 1, 0, nbytes), *map(ctypes.c_uint64, (nbytes, low, high))

    def _convert(self, target, source, count):
        source_size, size = (int(bits) // 8 for bits in re.findall(r"\d+", self._name))
        return (
            self._pointer(target, size, 0, count * size),
            self._pointer(source, source_size, 0, count * source_size),
            ctypes.c_int64(count),
        )

    def _gather(self, target, source, count, layout):
        width = int(self._name.partition("_")[2])
        expected = ctypes.c_int.in_dll(self._library, "layout_size").value
        require(layout.nbytes == expected, f"a layout of {layout.nbytes} bytes, not {expected}")
        ndim, shape, strides = layout.item()
        shape, strides = shape[:ndim].tolist(), strides[:ndim].tolist()
        require(ndim > 0 and count == math.prod(shape), f"{count} words of a shape of {shape}")
        require(math.gcd(width, *strides) == width, f"misaligned: {strides} in words of {width}")
        reaches = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
        start = sum(reach for reach in reaches if reach < 0)
        stop = sum(reach for reach in reaches if reach > 0) + width
        return (
            self._pointer(target, width, 0, count * width),
            self._pointer(source, width, start, stop),
            ctypes.c_int64(count),
            layout.tobytes(),
        )

    def _pointer(self, address, alignment, start, stop):
        """Check the bytes from `start` to `stop` around `address`, and return its host pointer."""
        address = int(address)
        require(address % alignment == 0, f"misaligned: {address:#x} in words of {alignment}")
        span = self._memory.device_span(self._device, address + start, int(stop) - start)
        require(not any(map(span.overlaps, self.spans)), "overlap: a kernel writes what it reads")
        self.spans.append(span)
        return ctypes.c_void_p(span.data.ctypes.data - start)
