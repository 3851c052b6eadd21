"""Presents the C extension as a backend with one device and no streams."""

from __future__ import annotations

from storage_core.backend import (
    Adoption,
    BatchCopy,
    Convert,
    Decode,
    DeviceInfo,
    Fill,
    HostMemory,
    StridedCopy,
)
from storage_core_cpu import _native, machine
from storage_core_cpu._native import Block

OFFERED = (HostMemory, Adoption, Fill, Convert, StridedCopy, BatchCopy, Decode)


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
        return Capabilities() if protocol in OFFERED else None


class Capabilities:
    """Every capability at once. Each method is the C function itself, with no frame around it."""

    dtypes = _native.DTYPES

    view = staticmethod(_native.view)
    adopt = staticmethod(_native.adopt)
    locate = staticmethod(_native.locate)
    fill = staticmethod(_native.fill)
    convert = staticmethod(_native.convert)
    copy_strided = staticmethod(_native.copy_strided)
    copy_batch = staticmethod(_native.copy_batch)
    decode_blocks = staticmethod(_native.decode_blocks)
    decode_scaled = staticmethod(_native.decode_scaled)
