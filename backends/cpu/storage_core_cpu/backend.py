"""Presents the C extension as a backend with one device and no streams."""

from __future__ import annotations

from types import NotImplementedType

from storage_core.backend import Adoption, Convert, DeviceInfo, Fill, Gather, HostMemory
from storage_core_cpu import _native, machine
from storage_core_cpu._native import Block


class CpuBackend:
    """Host memory. Making one sizes the process's thread pool, but starts no thread yet."""

    api_version = 1

    def __init__(self) -> None:
        self._threads = machine.thread_count(_native.MAX_THREADS)
        _native.set_threads(self._threads)

    def devices(self) -> list[DeviceInfo]:
        threads = "1 thread" if self._threads == 1 else f"{self._threads} threads"
        name = f"host ({_native.kernel_sets()[0]} kernels, {threads})"
        return [DeviceInfo(name, total_bytes=machine.total_bytes())]

    def allocate(self, index: int, nbytes: int) -> Block:
        return _native.allocate(nbytes)

    def capability(self, index: int, protocol: type) -> Capabilities | None:
        offered = protocol in (HostMemory, Adoption, Fill, Convert, Gather)
        return Capabilities() if offered else None


class Capabilities:
    """`HostMemory`, `Adoption`, `Fill`, `Convert` and `Gather`, none of which needs any state."""

    def view(self, handle: Block) -> memoryview:
        return handle.native

    def adopt(self, buffer: memoryview, nbytes: int) -> Block:
        return _native.adopt(buffer, nbytes)

    def locate(self, handle: Block) -> tuple[None, int]:
        return None, handle.address

    def fill(self, target: Block, offset: int, nbytes: int, pattern: bytes, stream: None) -> None:
        _native.fill(target, offset, nbytes, pattern)

    def convert(
        self,
        target: Block,
        offset: int,
        dtype: str,
        source: Block,
        source_offset: int,
        source_dtype: str,
        count: int,
        stream: None,
    ) -> NotImplementedType | None:
        return _native.convert(target, offset, dtype, source, source_offset, source_dtype, count)

    def gather(
        self,
        target: Block,
        offset: int,
        source: Block,
        source_offset: int,
        itemsize: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        stream: None,
    ) -> None:
        _native.gather(target, offset, source, source_offset, itemsize, shape, strides)
