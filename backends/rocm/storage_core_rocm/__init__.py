"""AMD GPUs for storage_core, through CuPy's ROCm build."""

from storage_core_rocm.backend import RocmBackend

__all__ = ["RocmBackend"]
