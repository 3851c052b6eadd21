"""Finds and numbers the adapters that become `wgpu:N`."""

from __future__ import annotations

import os
import sys

import wgpu

_APIS = ("Metal", "Vulkan", "D3D12")
_TYPES = ("DiscreteGPU", "IntegratedGPU")


def find() -> list[wgpu.GPUAdapter]:
    """List real GPUs first, discrete before integrated, and software renderers last."""
    adapters = _enumerate_quietly()
    hardware = [adapter for adapter in adapters if adapter.info["adapter_type"] != "CPU"]
    software = [adapter for adapter in adapters if adapter.info["adapter_type"] == "CPU"]
    hardware.sort(key=lambda adapter: _rank(adapter.info["adapter_type"], _TYPES))
    return _through_one_api(hardware) + _through_one_api(software)


def _enumerate_quietly() -> list[wgpu.GPUAdapter]:
    """Drivers look for a Wayland display, and libwayland prints an error if it has nowhere to look.

    That is so on servers and in containers. Given a place that holds no display, it says nothing.
    """
    is_headless = sys.platform == "linux" and "XDG_RUNTIME_DIR" not in os.environ
    if is_headless:
        os.environ["XDG_RUNTIME_DIR"] = os.devnull
    try:
        return list(wgpu.gpu.enumerate_adapters_sync())
    finally:
        if is_headless:
            os.environ.pop("XDG_RUNTIME_DIR", None)


def _through_one_api(adapters: list[wgpu.GPUAdapter]) -> list[wgpu.GPUAdapter]:
    """Keep the adapters of the best API, since wgpu lists a GPU again for each that reaches it."""
    apis = [adapter.info["backend_type"] for adapter in adapters]
    best = min(apis, key=lambda api: _rank(api, _APIS), default=None)
    return [adapter for adapter in adapters if adapter.info["backend_type"] == best]


def _rank(name: str, preferred: tuple[str, ...]) -> int:
    return preferred.index(name) if name in preferred else len(preferred)
