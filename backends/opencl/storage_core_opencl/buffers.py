"""Device memory: the handle on a `cl.Buffer`, ours or adopted."""

from __future__ import annotations

from typing import cast

import numpy as np
import pyopencl as cl
from pyopencl.tools import PooledBuffer
from storage_core_gpu.host import host_address
from storage_core_gpu.plans import WIDEST

from storage_core_opencl.device import Device
from storage_core_opencl.errors import may_run_out_of_memory
from storage_core_opencl.streams import Stream


class Handle:
    """A buffer of one device. Each method only queues its work."""

    address = 0  # Modulo 16, for the kernels: OpenCL aligns buffers and sub-buffers more widely.
    kernels_may_read = kernels_may_write = True

    def __init__(self, device: Device, native: cl.Buffer) -> None:
        self.device = device
        self.native = native
        self.nbytes = native.size

    @may_run_out_of_memory
    def write(self, offset: int, source: memoryview, stream: Stream) -> None:
        stream.queue.upload(self.native, offset, source)

    @may_run_out_of_memory
    def read(self, offset: int, target: memoryview, stream: Stream) -> None:
        stream.queue.download(self.native, offset, target)

    @may_run_out_of_memory
    def copy_from(
        self, offset: int, source: Handle, source_offset: int, nbytes: int, stream: Stream
    ) -> None:
        cl.enqueue_copy(
            stream.queue.native,
            self.native,
            source.native,
            dst_offset=offset,
            src_offset=source_offset,
            byte_count=nbytes,
        )

    def free(self) -> None:
        self.native.release()


class Adoption:
    """The `Adoption` capability, for buffers, sub-buffers and the blocks of PyOpenCL's pool."""

    def __init__(self, device: Device) -> None:
        self._device = device

    def adopt(self, buffer: object, nbytes: int) -> Handle:
        if not isinstance(buffer, cl.Buffer | PooledBuffer):
            raise TypeError(
                "expected a pyopencl.Buffer, such as an Array's base_data, "
                f"not {type(buffer).__name__}"
            )
        # A pooled block can do all that a Buffer can, and goes back to its pool once dropped.
        handle = Handle(self._device, cast(cl.Buffer, buffer))
        if handle.native.context != self._device.context:
            raise ValueError(
                "the buffer belongs to another device or context; "
                "allocate it in storage_core.runtime(device)"
            )
        if handle.nbytes < nbytes:
            raise IndexError(f"the buffer has {handle.nbytes} bytes, but {nbytes} are needed")
        # The flags may forbid an access, which OpenCL would leave undefined.
        flags, is_aligned = handle.native.flags, _is_aligned(handle.native)
        handle.kernels_may_read = is_aligned and not flags & cl.mem_flags.WRITE_ONLY
        handle.kernels_may_write = is_aligned and not flags & cl.mem_flags.READ_ONLY
        return handle

    @staticmethod
    def locate(handle: Handle) -> tuple[int, int]:
        buffer = handle.native
        parent = cast(cl.Buffer | None, buffer.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT))
        # Sub-buffers do not nest.
        return (buffer.int_ptr, 0) if parent is None else (parent.int_ptr, buffer.offset)


def _is_aligned(buffer: cl.Buffer) -> bool:
    """A driver may run kernels on the host memory under a buffer, wherever that starts."""
    if not buffer.flags & cl.mem_flags.USE_HOST_PTR:
        return True
    return host_address(buffer.get_host_array((1,), np.dtype(np.uint8))) % WIDEST == 0
