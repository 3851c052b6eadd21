"""Intel's SYCL devices for storage_core, through dpctl."""

from storage_core_sycl.backend import SyclBackend

__all__ = ["SyclBackend"]
