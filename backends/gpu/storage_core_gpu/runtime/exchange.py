"""Memory and streams that other libraries name by number."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from numbers import Integral

from storage_core_gpu.runtime.device import Device
from storage_core_gpu.runtime.memory import CudaHandle
from storage_core_gpu.runtime.streams import CudaStream, CudaStreams

# DLPack keeps 0, 1 and 2 for default streams, whether or not a platform has them.
_DL_LOWEST_HANDLE = 3


@dataclass(frozen=True)
class _NumberedStream:
    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


class CudaExchange:
    """The `Adoption`, `DLPack` and `CurrentDevice` capabilities."""

    def __init__(self, device: Device, streams: CudaStreams) -> None:
        self._device = device
        self._streams = streams
        self.dl_device = (device.dl_type, device.index)

    def adopt(self, buffer: object, nbytes: int) -> CudaHandle:
        device = self._device
        if isinstance(buffer, bool) or not isinstance(buffer, Integral):
            raise TypeError(
                f"a {device.platform} buffer is an int address, such as CuPy's array.data.ptr or "
                f"torch's tensor.data_ptr(); got {type(buffer).__name__}"
            )
        address = int(buffer)
        owner = self.index_of(address)
        if owner != device.index:
            raise ValueError(
                f"the address {address:#x} is on {device.kind}:{owner}, not on {device}"
            )
        # CuPy cannot ask for an allocation's extent, so this is the most that can be checked.
        if self._owner_of(address + nbytes - 1) != owner:
            raise IndexError(f"the memory at {address:#x} ends before {nbytes} bytes")
        return CudaHandle(device, address, nbytes)

    def locate(self, handle: CudaHandle) -> tuple[Hashable, int]:
        # All the GPUs of a process share one address space.
        return self._device.kind, handle.native

    def address(self, handle: CudaHandle) -> int:
        return handle.native

    def index_of(self, address: int) -> int:
        owner = self._owner_of(address)
        if owner is None:
            platform = self._device.platform
            raise ValueError(
                f"the address {address:#x} is not in the memory of any {platform} device"
            )
        return owner

    def stream_number(self, stream: CudaStream) -> int:
        return stream.handle or self._device.dl_default_streams[0]

    def numbered_stream(self, number: int | None) -> CudaStream:
        defaults = self._device.dl_default_streams
        if number is None or (isinstance(number, int) and number in defaults):
            return self._streams.default()
        if not isinstance(number, int) or number < _DL_LOWEST_HANDLE:
            raise ValueError(
                f"{number!r} does not name a {self._device.platform} stream: use "
                f"{' or '.join(map(str, defaults))} for the default stream, or a stream's handle"
            )
        return self._streams.wrap(_NumberedStream(number))

    def call_as_current(self, function: Callable[[], object]) -> object:
        return self._device.call(function)

    def _owner_of(self, address: int) -> int | None:
        if not 0 < address < 2**63:
            return None
        # Any GPU can answer, and none should get a context just for that.
        runtime = self._device.runtime
        memory = self._device.ask_any(runtime.pointerGetAttributes, address)
        on_device = memory.type in (runtime.memoryTypeDevice, runtime.memoryTypeManaged)
        return memory.device if on_device else None
