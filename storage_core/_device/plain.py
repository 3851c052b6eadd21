"""Host memory in NumPy arrays: the `cpu` backend when no plugin is installed.

It is also the worked example for authors. The kind `cpu` needs the two capabilities at the end;
any other kind is complete without them.
"""

from __future__ import annotations

import numpy as np
import numpy.typing as npt

from storage_core.backend import Adoption, DeviceInfo, HostMemory

ALIGNMENT = 64


class PlainHandle:
    def __init__(self, array: npt.NDArray[np.uint8]) -> None:
        self.native = array
        self.nbytes = array.nbytes

    def write(self, offset: int, source: memoryview, stream: None) -> None:
        self.native[offset : offset + source.nbytes] = np.frombuffer(source, np.uint8)

    def read(self, offset: int, target: memoryview, stream: None) -> None:
        np.frombuffer(target, np.uint8)[:] = self.native[offset : offset + target.nbytes]

    def copy_from(
        self, offset: int, source: PlainHandle, source_offset: int, nbytes: int, stream: None
    ) -> None:
        self.native[offset : offset + nbytes] = source.native[source_offset:][:nbytes]

    def free(self) -> None:
        self.native = np.empty(0, np.uint8)


class PlainBackend:
    api_version = 1

    def devices(self) -> list[DeviceInfo]:
        return [DeviceInfo("host (NumPy)")]

    def allocate(self, index: int, nbytes: int) -> PlainHandle:
        try:
            padded = np.empty(nbytes + ALIGNMENT, np.uint8)
        except ValueError as error:  # NumPy's answer to a size that it cannot index.
            raise MemoryError(str(error)) from error
        start = -padded.__array_interface__["data"][0] % ALIGNMENT
        return PlainHandle(padded[start : start + nbytes])

    def capability(self, index: int, protocol: type) -> PlainMemory | None:
        return PlainMemory() if protocol in (HostMemory, Adoption) else None


class PlainMemory:
    """The `HostMemory` and `Adoption` capabilities."""

    def view(self, handle: PlainHandle) -> memoryview:
        return handle.native.data

    def adopt(self, buffer: memoryview, nbytes: int) -> PlainHandle:
        array = np.frombuffer(buffer, np.uint8)
        if array.nbytes < nbytes:
            raise IndexError(f"the buffer holds {array.nbytes} bytes, not {nbytes}")
        return PlainHandle(array[:nbytes])

    def locate(self, handle: PlainHandle) -> tuple[None, int]:
        return None, handle.native.__array_interface__["data"][0]
