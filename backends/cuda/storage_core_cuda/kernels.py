"""Launches the kernels of kernels.cu.

A misaligned access kills the whole CUDA context, and adopted memory may start anywhere, so
alignment is judged from addresses, never from offsets.
"""

from __future__ import annotations

import itertools
import math
import threading
from importlib import resources
from types import NotImplementedType

import numpy as np

from storage_core_cuda import seam
from storage_core_cuda.device import Device
from storage_core_cuda.memory import CudaHandle
from storage_core_cuda.streams import CudaStream

SOURCE = resources.files("storage_core_cuda").joinpath("kernels.cu").read_text("ascii")

# Axes are longer than 1, so no tensor that fits in memory comes near 64 of them.
LAYOUT = np.dtype([("ndim", "i8"), ("shape", "i8", 64), ("strides", "i8", 64)])

_FLOAT_SIZES = {"float32": 4, "float16": 2, "bfloat16": 2}
_WIDEST_WORD = 16
_THREADS = 256
_MAX_BLOCKS = 8192

NAMES = (
    "fill",
    *(f"convert_{old}_to_{new}" for old, new in itertools.permutations(_FLOAT_SIZES, 2)),
    *(f"gather_{width}" for width in (1, 2, 4, 8, _WIDEST_WORD)),
)


class CudaKernels:
    """The `Fill`, `Convert` and `Gather` capabilities."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._lock = threading.Lock()
        self._functions: dict[str, seam.Function] = {}

    def fill(
        self, target: CudaHandle, offset: int, nbytes: int, pattern: bytes, stream: CudaStream
    ) -> None:
        device, address = self._device, target.native + offset
        if len(set(pattern)) == 1:
            device.call(device.runtime.memsetAsync, address, pattern[0], nbytes, stream.handle)
            return
        word = bytes(pattern[(byte - address) % len(pattern)] for byte in range(_WIDEST_WORD))
        arguments = (np.uint64(address), np.int64(nbytes), *np.frombuffer(word, np.uint64))
        self._launch("fill", nbytes // _WIDEST_WORD + 1, arguments, stream)

    def convert(
        self,
        target: CudaHandle,
        offset: int,
        dtype: str,
        source: CudaHandle,
        source_offset: int,
        source_dtype: str,
        count: int,
        stream: CudaStream,
    ) -> NotImplementedType | None:
        address, source_address = target.native + offset, source.native + source_offset
        if not (_can_convert(address, dtype) and _can_convert(source_address, source_dtype)):
            return NotImplemented  # type: ignore[no-any-return]
        arguments = (np.uint64(address), np.uint64(source_address), np.int64(count))
        self._launch(f"convert_{source_dtype}_to_{dtype}", count, arguments, stream)
        return None

    def gather(
        self,
        target: CudaHandle,
        offset: int,
        source: CudaHandle,
        source_offset: int,
        itemsize: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        stream: CudaStream,
    ) -> None:
        address, source_address = target.native + offset, source.native + source_offset
        strides = tuple(stride * itemsize for stride in strides)

        # Each unbroken run of bytes moves in the widest words that stay aligned.
        run = itemsize
        if strides[-1] == itemsize:
            run, shape, strides = shape[-1] * itemsize, shape[:-1], strides[:-1]
        width = math.gcd(_WIDEST_WORD, run, address, source_address, *strides)
        if run > width or not shape:
            shape, strides = (*shape, run // width), (*strides, width)

        layout = np.zeros(1, LAYOUT)
        layout["ndim"] = len(shape)
        layout["shape"][0, : len(shape)] = shape
        layout["strides"][0, : len(shape)] = strides
        count = math.prod(shape)
        arguments = (np.uint64(address), np.uint64(source_address), np.int64(count), layout)
        self._launch(f"gather_{width}", count, arguments, stream)

    def _launch(
        self, name: str, threads: int, arguments: tuple[object, ...], stream: CudaStream
    ) -> None:
        function = (self._functions or self._device.call(self._load))[name]
        blocks = min(-(-threads // _THREADS), _MAX_BLOCKS)
        self._device.call(function, (blocks,), (_THREADS,), arguments, stream=stream.native)

    def _load(self) -> dict[str, seam.Function]:
        with self._lock:
            if not self._functions:
                # RawKernel would insist on the toolkit's headers, even for a source without any.
                cubin, _ = self._device.cuda.compiler.compile_using_nvrtc(SOURCE)
                module = self._device.cuda.Module()
                module.load(cubin)
                # CuPy gives a new thread a context for a load or a launch, but not for a look-up.
                self._functions = {name: module.get_function(name) for name in NAMES}
            return self._functions


def _can_convert(address: int, dtype: str) -> bool:
    return dtype in _FLOAT_SIZES and address % _FLOAT_SIZES[dtype] == 0
