"""One open device, and its capabilities."""

from __future__ import annotations

import dpctl
import dpctl.memory

from storage_core import backend
from storage_core_sycl import memory
from storage_core_sycl.exchange import Exchange
from storage_core_sycl.streams import Streams


class Device:
    """A device in its platform's default context. It is also the `Runtime` capability."""

    def __init__(self, devices: list[dpctl.SyclDevice], index: int) -> None:
        device = devices[index]
        # A capsule has no field for a context, so every library assumes the default one.
        self.context = device.sycl_platform.default_context
        streams = Streams(self.context, device)
        self._queue = streams.default().native
        exchange = Exchange(streams, devices)
        self.capabilities: dict[type, object] = {
            backend.Runtime: self,
            backend.Streams: streams,
            backend.Pinning: memory.Pinning(self._queue),
            backend.Fill: memory.Fill(),
            backend.Adoption: exchange,
            backend.DLPack: exchange,
            backend.StreamObjects: exchange,
            backend.HostWait: exchange,
        }

    def allocate(self, nbytes: int) -> memory.Handle:
        return memory.Handle(memory.allocate(dpctl.memory.MemoryUSMDevice, nbytes, self._queue))
