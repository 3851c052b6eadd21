"""Finds the GPUs and hands out their capabilities."""

from __future__ import annotations

from abc import ABC, abstractmethod
from functools import cached_property

import storage_core.backend as protocols
from storage_core_gpu import kernels
from storage_core_gpu.runtime.allocation import Allocator
from storage_core_gpu.runtime.device import Device
from storage_core_gpu.runtime.exchange import CudaExchange
from storage_core_gpu.runtime.launcher import CudaKernels
from storage_core_gpu.runtime.memory import CudaHandle, CudaPeerCopy, CudaPinning
from storage_core_gpu.runtime.streams import CudaStreams


class CuPyBackend(ABC):
    """GPUs, numbered as their runtime numbers them. Listing them creates no context."""

    api_version = 1

    @abstractmethod
    def find_devices(self) -> list[Device]:
        """Return the GPUs, or raise an error whose one line says why there are none."""

    def devices(self) -> list[protocols.DeviceInfo]:
        return [_describe(allocator.device) for allocator in self._allocators]

    def allocate(self, index: int, nbytes: int) -> CudaHandle:
        return self._allocators[index].allocate(nbytes)

    def capability(self, index: int, protocol: type) -> object | None:
        return self._capabilities[index].get(protocol)

    @cached_property
    def _allocators(self) -> list[Allocator]:
        return [Allocator(device) for device in self.find_devices()]

    @cached_property
    def _capabilities(self) -> list[dict[type, object]]:
        return [_capabilities_of(allocator) for allocator in self._allocators]


def _describe(device: Device) -> protocols.DeviceInfo:
    properties = device.runtime.getDeviceProperties(device.index)
    name, total = properties["name"].decode(), properties["totalGlobalMem"]
    return protocols.DeviceInfo(name, total_bytes=total, max_allocation=total)


def _capabilities_of(allocator: Allocator) -> dict[type, object]:
    device = allocator.device
    streams = CudaStreams(device)
    exchange = CudaExchange(device, streams)
    return {
        protocols.Streams: streams,
        protocols.Compiler: device,
        protocols.Pinning: CudaPinning(device),
        protocols.PeerCopy: CudaPeerCopy(device),
        protocols.Adoption: exchange,
        protocols.DLPack: exchange,
        protocols.CurrentDevice: exchange,
        **dict.fromkeys(kernels.CAPABILITIES, CudaKernels(allocator)),
    }
