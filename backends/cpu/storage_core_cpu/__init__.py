"""The tuned `cpu` backend of storage-core: threads and SIMD kernels in C."""

from storage_core_cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
