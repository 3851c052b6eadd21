"""The WebGPU backend for storage_core, on wgpu-py."""

from storage_core_wgpu.backend import WgpuBackend

__all__ = ["WgpuBackend"]
