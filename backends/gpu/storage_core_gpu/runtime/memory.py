"""Device memory, pinned memory, and the copies between them.

Every copy is only queued.
"""

from __future__ import annotations

import ctypes

from storage_core_gpu.runtime import cupy_api
from storage_core_gpu.runtime.cupy_api import Status
from storage_core_gpu.runtime.device import Device
from storage_core_gpu.runtime.streams import CudaStream


class CudaHandle:
    """A range of one device's memory. `native` is its address."""

    __slots__ = ("address", "device", "native", "nbytes")

    def __init__(self, device: Device, address: int, nbytes: int) -> None:
        self.device = device
        self.native = self.address = address
        self.nbytes = nbytes

    def write(self, offset: int, source: memoryview, stream: CudaStream) -> None:
        kind = self.device.runtime.memcpyHostToDevice
        self._copy(self.native + offset, cupy_api.host_address(source), source.nbytes, kind, stream)

    def read(self, offset: int, target: memoryview, stream: CudaStream) -> None:
        kind = self.device.runtime.memcpyDeviceToHost
        self._copy(cupy_api.host_address(target), self.native + offset, target.nbytes, kind, stream)

    def copy_from(
        self, offset: int, source: CudaHandle, source_offset: int, nbytes: int, stream: CudaStream
    ) -> None:
        kind = self.device.runtime.memcpyDeviceToDevice
        self._copy(self.native + offset, source.native + source_offset, nbytes, kind, stream)

    def free(self) -> None:
        self.device.call(self.device.runtime.free, self.native)

    def _copy(self, target: int, source: int, nbytes: int, kind: int, stream: CudaStream) -> None:
        device = self.device
        device.call(device.runtime.memcpyAsync, target, source, nbytes, kind, stream.handle)


class PinnedBlock:
    """Page-locked host memory."""

    def __init__(self, device: Device, address: int, nbytes: int) -> None:
        self._device = device
        self._address = address
        self.view = memoryview((ctypes.c_ubyte * nbytes).from_address(address)).cast("B")

    def free(self) -> None:
        self._device.call(self._device.runtime.freeHost, self._address)


class CudaPinning:
    """The `Pinning` capability."""

    # The driver stages pageable memory itself, on one thread. The core's staging can only win
    # once a transfer is long enough to overlap several chunks.
    stage_from = 16 << 20

    def __init__(self, device: Device) -> None:
        self._device = device

    def allocate(self, nbytes: int) -> PinnedBlock:
        runtime = self._device.runtime
        address = self._device.call(runtime.hostAlloc, nbytes, runtime.hostAllocPortable)
        return PinnedBlock(self._device, address, nbytes)


class CudaPeerCopy:
    """The `PeerCopy` capability. Where two GPUs have no link, the driver goes through the host."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._known_peers: set[int] = set()

    def copy_peer(
        self,
        target: CudaHandle,
        offset: int,
        source: CudaHandle,
        source_offset: int,
        nbytes: int,
        stream: CudaStream,
    ) -> None:
        device, peer = self._device, source.device.index
        if peer not in self._known_peers:
            self._link_to(peer)
            self._known_peers.add(peer)
        device.call(
            device.runtime.memcpyPeerAsync,
            target.native + offset,
            device.index,
            source.native + source_offset,
            peer,
            nbytes,
            stream.handle,
        )

    def _link_to(self, peer: int) -> None:
        runtime = self._device.runtime
        if not runtime.deviceCanAccessPeer(self._device.index, peer):
            return
        try:
            self._device.call(runtime.deviceEnablePeerAccess, peer)
        except runtime.CUDARuntimeError as error:
            if error.status not in (Status.PEER_ACCESS_ALREADY_ENABLED, Status.TOO_MANY_PEERS):
                raise
