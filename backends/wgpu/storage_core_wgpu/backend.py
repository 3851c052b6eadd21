"""The class that the entry point names."""

from __future__ import annotations

from collections.abc import Sequence

from storage_core.backend import (
    Adoption,
    Convert,
    DeviceInfo,
    Fill,
    Runtime,
    StorageHandle,
    StridedCopy,
)
from storage_core_wgpu import adapters
from storage_core_wgpu.gpu import Gpu, align_down
from storage_core_wgpu.handle import WgpuCapabilities, WgpuHandle


class WgpuBackend:
    """The devices `wgpu:N`. A WebGPU device has a single queue, so there are no streams."""

    api_version = 1

    def __init__(self) -> None:
        self._adapters = adapters.find()
        self._gpus: dict[int, Gpu] = {}

    def devices(self) -> Sequence[DeviceInfo]:
        if not self._adapters:
            raise RuntimeError(
                "wgpu found no adapter. Install a Vulkan, Metal or Direct3D 12 driver; "
                "Debian's mesa-vulkan-drivers has one that needs no GPU."
            )
        return [
            DeviceInfo(
                f"{adapter.info['device']} ({adapter.info['backend_type']})",
                max_allocation=align_down(adapter.limits["max-buffer-size"]),
            )
            for adapter in self._adapters
        ]

    def allocate(self, index: int, nbytes: int) -> StorageHandle:
        gpu = self._open(index)
        return WgpuHandle(gpu, gpu.create_buffer(nbytes))

    def capability(self, index: int, protocol: type) -> WgpuCapabilities | None:
        if protocol in (Runtime, Adoption, Fill, Convert, StridedCopy):
            return WgpuCapabilities(self._open(index))
        return None

    def _open(self, index: int) -> Gpu:
        # No lock, which a signal handler could find held: of two that race, the first is kept.
        return self._gpus.get(index) or self._gpus.setdefault(index, Gpu(self._adapters[index]))
