"""Chooses and numbers the adapters that become `wgpu:N`."""

from __future__ import annotations

from collections.abc import Sequence

import wgpu

_APIS = ("Metal", "Vulkan", "D3D12")
_TYPES = ("DiscreteGPU", "IntegratedGPU")


def choose(adapters: Sequence[wgpu.GPUAdapter]) -> list[wgpu.GPUAdapter]:
    """Put real GPUs first, discrete before integrated, and software renderers last."""
    hardware = [adapter for adapter in adapters if adapter.info["adapter_type"] != "CPU"]
    software = [adapter for adapter in adapters if adapter.info["adapter_type"] == "CPU"]
    hardware.sort(key=lambda adapter: _rank(adapter.info["adapter_type"], _TYPES))
    return _through_one_api(hardware) + _through_one_api(software)


def _through_one_api(adapters: list[wgpu.GPUAdapter]) -> list[wgpu.GPUAdapter]:
    """Keep the adapters of the best API, since wgpu lists a GPU again for each that reaches it."""
    apis = [adapter.info["backend_type"] for adapter in adapters]
    best = min(apis, key=lambda api: _rank(api, _APIS), default=None)
    return [adapter for adapter in adapters if adapter.info["backend_type"] == best]


def _rank(name: str, preferred: tuple[str, ...]) -> int:
    return preferred.index(name) if name in preferred else len(preferred)
