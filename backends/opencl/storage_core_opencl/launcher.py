"""Builds the shared kernels for one device, and enqueues them."""

import sqlite3
import threading
from collections.abc import Sequence

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray
from storage_core_gpu.variants import Variant, read

from storage_core_opencl.buffers import Handle
from storage_core_opencl.device import Device
from storage_core_opencl.errors import may_run_out_of_memory
from storage_core_opencl.reentry import Section
from storage_core_opencl.streams import Stream

# One group size for every launch, because PoCL compiles a kernel anew for each size that it sees.
_GROUP_SIZE = 256
_TABLE_FLAGS = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR

# One for all devices, because PyOpenCL takes a lock of its own when it makes a kernel.
_LAUNCHING = Section()


class Launcher:
    """What the shared `Kernels` need of OpenCL."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._lock = threading.Lock()
        self._kernels: dict[Variant, cl.Kernel] = {}
        largest = min(_GROUP_SIZE, device.native.max_work_group_size)
        self.group_size = 1 << (largest.bit_length() - 1)

    @may_run_out_of_memory
    def launch(
        self,
        variant: Variant,
        groups: int,
        buffers: Sequence[Handle],
        table: NDArray[np.int64] | None,
        plan: bytes,
        stream: Stream,
    ) -> bool:
        """Decline also if the driver builds no kernels, or this call has interrupted a launch."""
        target = buffers[0]
        arguments: list[cl.Buffer | bytes] = [target.native]
        if not target.kernels_may_write:
            return False
        for source in buffers[1:]:
            if not source.kernels_may_read:
                return False
            arguments.append(source.native)
        if table is not None:  # OpenCL keeps the buffer for the launch.
            arguments.append(cl.Buffer(self._device.context, _TABLE_FLAGS, hostbuf=table))
        arguments.append(plan)
        return bool(_LAUNCHING.run(self._enqueue, variant, groups, arguments, stream))

    def _enqueue(
        self, variant: Variant, groups: int, arguments: list[cl.Buffer | bytes], stream: Stream
    ) -> bool:
        # A kernel object holds its arguments, so setting them and enqueueing must be one step.
        with self._lock:
            kernel = self._kernels.get(variant)
            if kernel is None:
                text = variant.text(read(__package__, "header.cl"), self.group_size)
                program = self._device.compiler.build(text)
                if program is None:
                    return False
                kernel = self._kernels[variant] = _kernel_of(program, variant.name)
            kernel(stream.queue.native, (groups * self.group_size,), (self.group_size,), *arguments)
        return True


def _kernel_of(program: cl.Program, name: str) -> cl.Kernel:
    try:
        return _typed(cl.Kernel(program, name))
    except (OSError, sqlite3.Error):
        # PyOpenCL keeps its launch code on disk, and makes no kernel at all if that fails. This is
        # what its variable PYOPENCL_NO_CACHE sets.
        cl._PYOPENCL_NO_CACHE = True
        return _typed(cl.Kernel(program, name))


def _typed(kernel: cl.Kernel) -> cl.Kernel:
    """Say that the last argument is plain bytes. PyOpenCL takes 20 us a launch to find that out."""
    kernel.set_scalar_arg_dtypes([*[None] * (kernel.num_args - 1), np.dtype(np.void)])
    return kernel
