"""OpenCL devices for storage_core, with the data resident in `pyopencl.Buffer`s."""

from storage_core_opencl.backend import OpenCLBackend

__all__ = ["OpenCLBackend"]
