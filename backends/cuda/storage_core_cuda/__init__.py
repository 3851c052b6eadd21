"""NVIDIA GPUs for storage_core, through CuPy."""

from storage_core_cuda.backend import CudaBackend

__all__ = ["CudaBackend"]
