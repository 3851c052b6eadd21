"""The `npu` backend for storage_core.

It keeps its data in bytearrays. Replace those with your device's memory, one method at a time.

Offsets are bytes, and ranges are never empty or out of bounds. Each call must be complete on
return. Calls come from any thread at the same time, even on neighbouring bytes of one handle.
"""

from __future__ import annotations

from collections.abc import Sequence

from storage_core.backend import DeviceInfo, StorageHandle, Stream


class NpuHandle:
    """One untyped allocation."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        # Kernels receive this object as `v.buffer` from `Storage.native()`.
        self.native = memoryview(bytearray(nbytes))

    def write(self, offset: int, source: memoryview, stream: Stream | None) -> None:
        """Copy all of `source` from the host to `offset`."""
        self.native[offset : offset + source.nbytes] = source

    def read(self, offset: int, target: memoryview, stream: Stream | None) -> None:
        """Fill all of `target`, on the host, with the bytes at `offset`."""
        target[:] = self.native[offset : offset + target.nbytes]

    def copy_from(
        self,
        offset: int,
        source: NpuHandle,
        source_offset: int,
        nbytes: int,
        stream: Stream | None,
    ) -> None:
        """Copy within the device. `source` may be this handle, but the ranges never overlap."""
        self.native[offset : offset + nbytes] = source.native[
            source_offset : source_offset + nbytes
        ]

    def free(self) -> None:
        """Give the memory back. Called once, after all work on it."""
        self.native.release()


class NpuBackend:
    """The devices `npu:N`. The entry point in pyproject.toml names this class."""

    api_version = 1

    def devices(self) -> Sequence[DeviceInfo]:
        """List the devices by index, or raise an exception that says why there are none."""
        return [DeviceInfo("npu in host memory")]

    def allocate(self, index: int, nbytes: int) -> StorageHandle:
        """Allocate on device `index`, bypassing any pool. Raise MemoryError when it is full."""
        return NpuHandle(nbytes)
