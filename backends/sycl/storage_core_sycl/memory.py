"""USM blocks on the device and on the host."""

from __future__ import annotations

from typing import Any

import dpctl
import dpctl.memory
import numpy as np

from storage_core_sycl import library
from storage_core_sycl.streams import Stream

_ALIGNMENT = 64


def allocate(kind: Any, nbytes: int, queue: dpctl.SyclQueue) -> Any:
    """Make one of dpctl's memory objects, which frees its bytes when it is dropped."""
    try:
        return kind(nbytes, alignment=_ALIGNMENT, queue=queue)
    except (dpctl.memory.USMAllocationError, OverflowError) as error:
        raise MemoryError(f"SYCL has no room for {nbytes} bytes") from error


class Handle:
    """One of dpctl's memory objects, ours or adopted."""

    def __init__(self, native: Any) -> None:
        self.native = native
        self.nbytes: int = native.nbytes
        self.address: int = native.__sycl_usm_array_interface__["data"][0]

    def write(self, offset: int, source: memoryview, stream: Stream) -> None:
        library.copy(stream.native, self.address + offset, _address_of(source), source.nbytes)

    def read(self, offset: int, target: memoryview, stream: Stream) -> None:
        library.copy(stream.native, _address_of(target), self.address + offset, target.nbytes)

    def copy_from(
        self, offset: int, source: Handle, source_offset: int, nbytes: int, stream: Stream
    ) -> None:
        library.copy(stream.native, self.address + offset, source.address + source_offset, nbytes)

    def free(self) -> None:
        self.native = None


class Fill:
    """The `Fill` capability."""

    def fill(
        self, target: Handle, offset: int, nbytes: int, pattern: bytes, stream: Stream
    ) -> None:
        library.fill(stream.native, target.address + offset, pattern, nbytes // len(pattern))


class PinnedHandle:
    """One block of host USM, which its view keeps alive."""

    def __init__(self, memory: dpctl.memory.MemoryUSMHost) -> None:
        self.view = memoryview(memory)

    def free(self) -> None:
        del self.view


class Pinning:
    """The `Pinning` capability."""

    stage_from = None  # SYCL copies pageable memory asynchronously too.

    def __init__(self, queue: dpctl.SyclQueue) -> None:
        self._queue = queue

    def allocate(self, nbytes: int) -> PinnedHandle:
        return PinnedHandle(allocate(dpctl.memory.MemoryUSMHost, nbytes, self._queue))


def _address_of(host: memoryview) -> int:
    # `array.ctypes` imports a module, which fails in a finalizer at interpreter exit.
    return int(np.frombuffer(host, np.uint8).__array_interface__["data"][0])
