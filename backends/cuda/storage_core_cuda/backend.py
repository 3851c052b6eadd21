"""The entry point: finds the GPUs and hands out their capabilities."""

from __future__ import annotations

from functools import cached_property

from storage_core.backend import (
    Adoption,
    Convert,
    DeviceInfo,
    DLPack,
    Fill,
    Gather,
    PeerCopy,
    Pinning,
    Streams,
)
from storage_core_cuda import seam
from storage_core_cuda.device import Device
from storage_core_cuda.exchange import CudaExchange
from storage_core_cuda.kernels import CudaKernels
from storage_core_cuda.memory import CudaHandle, CudaPeerCopy, CudaPinning
from storage_core_cuda.streams import CudaStreams


class CudaBackend:
    """NVIDIA GPUs, numbered as CUDA numbers them. Listing them creates no context."""

    api_version = 1

    def devices(self) -> list[DeviceInfo]:
        return [_describe(device) for device in self._devices]

    def allocate(self, index: int, nbytes: int) -> CudaHandle:
        device = self._devices[index]
        return CudaHandle(device, device.call(device.runtime.malloc, nbytes), nbytes)

    def capability(self, index: int, protocol: type) -> object | None:
        return self._capabilities[index].get(protocol)

    @cached_property
    def _devices(self) -> list[Device]:
        cuda = seam.load()
        try:
            count = cuda.runtime.getDeviceCount()
        except cuda.runtime.CUDARuntimeError as error:
            if error.status == seam.Status.INSUFFICIENT_DRIVER:
                raise RuntimeError("no NVIDIA driver, or one too old for this CuPy") from error
            raise
        return [Device(cuda, index) for index in range(count)]

    @cached_property
    def _capabilities(self) -> list[dict[type, object]]:
        return [_capabilities_of(device) for device in self._devices]


def _describe(device: Device) -> DeviceInfo:
    properties = device.runtime.getDeviceProperties(device.index)
    total = properties["totalGlobalMem"]
    return DeviceInfo(properties["name"].decode(), total_bytes=total, max_allocation=total)


def _capabilities_of(device: Device) -> dict[type, object]:
    streams = CudaStreams(device)
    exchange = CudaExchange(device, streams)
    kernels = CudaKernels(device)
    return {
        Streams: streams,
        Pinning: CudaPinning(device),
        PeerCopy: CudaPeerCopy(device),
        Adoption: exchange,
        DLPack: exchange,
        Fill: kernels,
        Convert: kernels,
        Gather: kernels,
    }
