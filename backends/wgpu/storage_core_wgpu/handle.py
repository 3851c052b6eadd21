"""One buffer as a StorageHandle, and the optional capabilities that work on such handles."""

from __future__ import annotations

from collections.abc import Hashable
from types import NotImplementedType

import wgpu

from storage_core_wgpu import ranges, strided
from storage_core_wgpu.convert import FORMATS, convert
from storage_core_wgpu.gpu import Gpu, Range, align_down
from storage_core_wgpu.strided import Elements


class WgpuHandle:
    def __init__(self, gpu: Gpu, buffer: wgpu.GPUBuffer) -> None:
        self._gpu = gpu
        self.native = buffer
        self.nbytes = align_down(buffer.size)

    def write(self, offset: int, source: memoryview, stream: None) -> None:
        ranges.write(self._gpu, self.native, offset, source)

    def read(self, offset: int, target: memoryview, stream: None) -> None:
        ranges.read(self._gpu, self.native, offset, target)

    def copy_from(
        self, offset: int, source: WgpuHandle, source_offset: int, nbytes: int, stream: None
    ) -> None:
        ranges.copy(self._gpu, self.native, offset, source.native, source_offset, nbytes)

    def free(self) -> None:
        # Not destroy(): a user may have kept `v.buffer`, and wgpu aborts the process when a
        # destroyed buffer is used. The memory goes back with the last reference.
        del self.native


class WgpuCapabilities:
    """Every capability of one device."""

    dtypes = frozenset(FORMATS)
    """The dtypes that `convert` takes."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu

    @property
    def context(self) -> wgpu.GPUDevice:
        return self._gpu.device

    def adopt(self, buffer: object, nbytes: int) -> WgpuHandle:
        if not isinstance(buffer, wgpu.GPUBuffer):
            raise TypeError(f"expected a wgpu.GPUBuffer, got {type(buffer).__name__}")
        handle = WgpuHandle(self._gpu, buffer)
        if handle.nbytes < nbytes:
            raise IndexError(
                f"the buffer has {handle.nbytes} bytes in whole 4-byte words, not {nbytes}"
            )
        self._gpu.check_usable(buffer)
        return handle

    def locate(self, handle: WgpuHandle) -> tuple[Hashable, int]:
        # Buffers have no addresses, so each is an address space of its own.
        return id(handle.native), 0

    def fill(
        self, target: WgpuHandle, offset: int, nbytes: int, pattern: bytes, stream: None
    ) -> None:
        ranges.fill(self._gpu, target.native, offset, nbytes, pattern)

    def convert(
        self,
        target: WgpuHandle,
        offset: int,
        dtype: str,
        source: WgpuHandle,
        source_offset: int,
        source_dtype: str,
        count: int,
        stream: None,
    ) -> NotImplementedType | None:
        if not {dtype, source_dtype} <= self.dtypes:
            return NotImplemented  # type: ignore[no-any-return]
        to, origin = FORMATS[dtype], FORMATS[source_dtype]
        after = Range(target.native, offset, count * to.itemsize)
        before = Range(source.native, source_offset, count * origin.itemsize)
        convert(self._gpu, after, to, before, origin)
        return None

    def copy_strided(
        self,
        target: WgpuHandle,
        offset: int,
        strides: tuple[int, ...],
        source: WgpuHandle,
        source_offset: int,
        source_strides: tuple[int, ...],
        itemsize: int,
        shape: tuple[int, ...],
        stream: None,
    ) -> None:
        to = Elements.of(target.native, offset, strides, itemsize)
        origin = Elements.of(source.native, source_offset, source_strides, itemsize)
        strided.copy(self._gpu, to, origin, shape, itemsize)
