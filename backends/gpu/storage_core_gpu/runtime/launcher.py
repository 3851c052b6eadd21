"""Compiles the shared kernels with NVRTC or hiprtc, and launches them."""

from __future__ import annotations

import itertools
import warnings
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from storage_core_gpu.cache import cached
from storage_core_gpu.kernels import Kernels, Outcome
from storage_core_gpu.runtime import cupy_api
from storage_core_gpu.runtime.allocation import Allocator
from storage_core_gpu.runtime.device import Device
from storage_core_gpu.runtime.memory import CudaHandle
from storage_core_gpu.runtime.streams import CudaEvent, CudaStream
from storage_core_gpu.variants import Variant, read

GROUP_SIZE = 256


def text_of(variant: Variant, device_type: type[Device]) -> str:
    return variant.text(read(__package__, "header.h") + device_type.conversions, GROUP_SIZE)


class Launcher:
    """What the shared `Kernels` need of CUDA or ROCm."""

    group_size = GROUP_SIZE

    def __init__(self, allocator: Allocator) -> None:
        self._allocator = allocator
        self._device = allocator.device
        self._functions: dict[Variant, cupy_api.Function] = {}
        self._tables: deque[tuple[CudaEvent, NDArray[np.int64]]] = deque()
        self._refusals = itertools.count()

    def launch(
        self,
        variant: Variant,
        groups: int,
        buffers: Sequence[CudaHandle],
        table: NDArray[np.int64] | None,
        plan: bytes,
        stream: CudaStream,
    ) -> bool:
        if not self._functions and (problem := self._device.problem()):
            if next(self._refusals) == 0:
                warnings.warn(f"{self._device}: {problem}", RuntimeWarning, stacklevel=1)
            return False
        if table is not None:
            with self._allocator.scratch(table.nbytes, stream) as block:
                self._upload(block, table, stream)
                return self.launch(variant, groups, (*buffers, block), None, plan, stream)
        call = self._device.call
        function = self._functions.get(variant) or call(self._load, variant)
        # CuPy passes an array of one element by value.
        arguments = *(np.uint64(b.native) for b in buffers), np.frombuffer(plan, f"V{len(plan)}")
        call(function, (groups,), (GROUP_SIZE,), arguments, stream=stream.native)
        return True

    def _upload(self, block: CudaHandle, table: NDArray[np.int64], stream: CudaStream) -> None:
        """Keep a table until it has been copied. CUDA need not take pageable memory at once."""
        with suppress(IndexError, ValueError):  # None is left, or another thread has taken it.
            while (oldest := self._tables[0])[0].done():
                self._tables.remove(oldest)
        block.write(0, table.data.cast("B"), stream)
        self._tables.append((stream.record(), table))

    def _load(self, variant: Variant) -> cupy_api.Function:
        """Two threads may both compile. That costs less than a lock, which a signal could hang."""
        device, cuda = self._device, self._device.cuda
        text = text_of(variant, type(device))
        job = text, device.options, device.architecture()
        key = *job, cuda.nvrtc.getVersion()
        # RawKernel has a cache, but insists on the toolkit's headers even for a source without any.
        image = cached(key, lambda: cuda.compiler.compile_using_nvrtc(*job)[0])
        module = cuda.Module()
        module.load(image)
        return self._functions.setdefault(variant, module.get_function(variant.name))


class CudaKernels(Kernels):
    """The kernel capabilities of one device."""

    def __init__(self, allocator: Allocator) -> None:
        super().__init__(Launcher(allocator))

    def fill(
        self, target: CudaHandle, offset: int, nbytes: int, pattern: bytes, stream: CudaStream
    ) -> Outcome:
        if len(set(pattern)) > 1:
            return super().fill(target, offset, nbytes, pattern, stream)
        device, address = target.device, target.native + offset
        device.call(device.runtime.memsetAsync, address, pattern[0], nbytes, stream.handle)
        return None
