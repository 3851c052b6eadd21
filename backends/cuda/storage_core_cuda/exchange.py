"""Memory and streams that other libraries name by number."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from numbers import Integral

from storage_core_cuda.device import Device
from storage_core_cuda.memory import CudaHandle
from storage_core_cuda.streams import CudaStream, CudaStreams

_DL_CUDA = 2
_DL_LEGACY_STREAM = 1


@dataclass(frozen=True)
class _NumberedStream:
    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


class CudaExchange:
    """The `Adoption` and `DLPack` capabilities."""

    def __init__(self, device: Device, streams: CudaStreams) -> None:
        self._device = device
        self._streams = streams
        self.dl_device = (_DL_CUDA, device.index)

    def adopt(self, buffer: object, nbytes: int) -> CudaHandle:
        if isinstance(buffer, bool) or not isinstance(buffer, Integral):
            raise TypeError(
                "a CUDA buffer is an int address, such as CuPy's array.data.ptr or torch's "
                f"tensor.data_ptr(); got {type(buffer).__name__}"
            )
        address = int(buffer)
        owner = self.index_of(address)
        if owner != self._device.index:
            raise ValueError(f"the address {address:#x} is on cuda:{owner}, not on {self._device}")
        # CuPy cannot ask for an allocation's extent, so this is the most that can be checked.
        if self._owner_of(address + nbytes - 1) != owner:
            raise IndexError(f"the memory at {address:#x} ends before {nbytes} bytes")
        return CudaHandle(self._device, address, nbytes)

    def locate(self, handle: CudaHandle) -> tuple[Hashable, int]:
        # All the GPUs of a process share one address space.
        return "cuda", handle.native

    def address(self, handle: CudaHandle) -> int:
        return handle.native

    def index_of(self, address: int) -> int:
        owner = self._owner_of(address)
        if owner is None:
            raise ValueError(f"the address {address:#x} is not in the memory of any CUDA device")
        return owner

    def stream_number(self, stream: CudaStream) -> int:
        return stream.handle or _DL_LEGACY_STREAM

    def numbered_stream(self, number: int | None) -> CudaStream:
        if number is None:
            return self._streams.default()
        if not isinstance(number, int) or number < _DL_LEGACY_STREAM:
            raise ValueError(
                f"{number!r} does not name a CUDA stream: use 1 for the legacy default stream, "
                "2 for the per-thread one, or a stream's handle"
            )
        return self._streams.wrap(_NumberedStream(number))

    def _owner_of(self, address: int) -> int | None:
        if not 0 < address < 2**63:
            return None
        runtime = self._device.runtime
        memory = self._device.call(runtime.pointerGetAttributes, address)
        on_device = memory.type in (runtime.memoryTypeDevice, runtime.memoryTypeManaged)
        return memory.device if on_device else None
