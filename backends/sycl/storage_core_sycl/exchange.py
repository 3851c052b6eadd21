"""Memory and queues that cross to and from other libraries."""

from __future__ import annotations

from collections.abc import Hashable
from numbers import Integral
from types import SimpleNamespace
from typing import Any

import dpctl
from dpctl.memory import MemoryUSMDevice, MemoryUSMHost, MemoryUSMShared, as_usm_memory

from storage_core_sycl import library
from storage_core_sycl.memory import Handle
from storage_core_sycl.streams import Stream, Streams

_DL_ONE_API = 14


class Exchange:
    """The `Adoption`, `DLPack`, `StreamObjects` and `HostWait` capabilities."""

    wait_on_host = True  # SYCL has no default queue, and dpnp names none of its own.

    def __init__(self, streams: Streams, devices: list[dpctl.SyclDevice]) -> None:
        self._devices = devices
        self._streams = streams
        self._queue = streams.default().native
        self._device = self._queue.sycl_device
        self.dl_device = (_DL_ONE_API, int(self._device.get_device_id()))

    def adopt(self, buffer: object, nbytes: int) -> Handle:
        address, available = _extent(buffer)
        if not library.can_reach(self._device, address):
            raise ValueError(
                f"the address {address:#x} is not USM of this device, in its default context"
            )
        # SYCL cannot say where an allocation ends, so this is all that a bare address allows.
        is_short = available is not None and available < nbytes
        if is_short or not library.can_reach(self._device, address + nbytes - 1):
            raise IndexError(f"the memory at {address:#x} ends before {nbytes} bytes")
        interface = {
            "version": 1,
            "data": (address, True),
            "shape": (nbytes,),
            "strides": None,
            "typestr": "|u1",
            "syclobj": self._queue,
        }
        window = SimpleNamespace(__sycl_usm_array_interface__=interface, owner=buffer)
        return Handle(as_usm_memory(window))

    def locate(self, handle: Handle) -> tuple[Hashable, int]:
        return "sycl", handle.address

    def address(self, handle: Handle) -> int:
        return handle.address

    def index_of(self, address: int) -> int:
        for index, device in enumerate(self._devices):
            if library.can_reach(device, address):
                return index
        raise ValueError(f"the address {address:#x} is not USM of any SYCL device")

    def stream_argument(self, stream: Stream) -> dpctl.SyclQueue:
        return stream.native

    def named_stream(self, argument: object) -> Stream:
        return self._streams.wrap_any(argument)


def _extent(buffer: Any) -> tuple[int, int | None]:
    """Return a buffer's address and, if it says, how many bytes follow."""
    if isinstance(buffer, Integral) and not isinstance(buffer, bool):
        return int(buffer), None
    if not isinstance(buffer, MemoryUSMDevice | MemoryUSMShared | MemoryUSMHost):
        raise TypeError(
            "a SYCL buffer is a dpctl.memory object or an int address, not "
            f"{type(buffer).__name__}; an array goes to from_dlpack"
        )
    base = buffer.__sycl_usm_array_interface__["data"][0]
    # The `data` of a dpnp slice is the whole allocation, with the slice's start in `ptr`.
    address = getattr(buffer, "ptr", None) or base
    return address, base + buffer.nbytes - address
