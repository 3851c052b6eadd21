"""Builds kernels.cl on first use, and launches its kernels."""

import functools
import math
import threading
from importlib import resources
from types import NotImplementedType

import numpy as np
import pyopencl as cl

from storage_core_opencl.buffers import Handle
from storage_core_opencl.device import Device
from storage_core_opencl.errors import may_run_out_of_memory
from storage_core_opencl.reentry import Section
from storage_core_opencl.streams import Stream

_ITEMSIZES = {"float32": 4, "float16": 2, "bfloat16": 2}

# One group size for every launch, because PoCL compiles a kernel anew for each size that it sees.
_GROUP_SIZE = 256

# One for all devices, because PyOpenCL takes a lock of its own when it makes a kernel.
_LAUNCHING = Section()


class Kernels:
    """The `Convert` and `Gather` capabilities."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._lock = threading.Lock()
        self._program: cl.Program | None = None
        self._kernels: dict[str, tuple[cl.Kernel, int]] = {}

    @may_run_out_of_memory
    def convert(
        self,
        target: Handle,
        offset: int,
        dtype: str,
        source: Handle,
        source_offset: int,
        source_dtype: str,
        count: int,
        stream: Stream,
    ) -> NotImplementedType | None:
        if not {dtype, source_dtype} <= _ITEMSIZES.keys() or not _kernel_may_use(target, source):
            return NotImplemented  # type: ignore[no-any-return]
        return self._launch(
            f"{source_dtype}_to_{dtype}",
            stream,
            count,
            target.native,
            np.int64(offset // _ITEMSIZES[dtype]),
            source.native,
            np.int64(source_offset // _ITEMSIZES[source_dtype]),
        )

    @may_run_out_of_memory
    def gather(
        self,
        target: Handle,
        offset: int,
        source: Handle,
        source_offset: int,
        itemsize: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        stream: Stream,
    ) -> NotImplementedType | None:
        if not _kernel_may_use(target, source):
            return NotImplemented  # type: ignore[no-any-return]
        # 64 axes would not fit in a kernel's arguments. OpenCL keeps the buffer for the launch.
        axes = cl.Buffer(
            self._device.context,
            cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR,
            hostbuf=np.array([*zip(shape, strides, strict=True)], np.int64),
        )
        return self._launch(
            f"gather_{itemsize}",
            stream,
            math.prod(shape),
            target.native,
            np.int64(offset // itemsize),
            source.native,
            np.int64(source_offset // itemsize),
            axes,
            np.int32(len(shape)),
        )

    def _launch(
        self, name: str, stream: Stream, count: int, *arguments: cl.Buffer | np.integer
    ) -> NotImplementedType | None:
        """Run one work item for each of `count` elements.

        Decline if the driver builds no kernels, or if this call has interrupted another launch.
        """
        if _LAUNCHING.run(self._enqueue, name, stream, count, *arguments):
            return None
        return NotImplemented  # type: ignore[no-any-return]

    def _enqueue(
        self, name: str, stream: Stream, count: int, *arguments: cl.Buffer | np.integer
    ) -> bool:
        # A kernel object holds its arguments, so setting them and enqueueing must be one step.
        with self._lock:
            if self._program is None:
                self._program = self._device.compiler.build(_source())
                if self._program is None:
                    return False
            if name not in self._kernels:
                self._kernels[name] = self._make_kernel(self._program, name)
            kernel, group = self._kernels[name]
            items = count + -count % group
            kernel(stream.queue.native, (items,), (group,), np.int64(count), *arguments)
        return True

    def _make_kernel(self, program: cl.Program, name: str) -> tuple[cl.Kernel, int]:
        """Return a kernel, and the size of its work groups."""
        kernel = cl.Kernel(program, name)
        largest = kernel.get_work_group_info(
            cl.kernel_work_group_info.WORK_GROUP_SIZE, self._device.native
        )
        return kernel, min(_GROUP_SIZE, largest)


@functools.cache
def _source() -> str:
    return (resources.files(__package__) / "kernels.cl").read_text(encoding="utf-8")


def _kernel_may_use(target: Handle, source: Handle) -> bool:
    """An adopted buffer's flags may forbid the access, which OpenCL would leave undefined."""
    return not (
        target.native.flags & cl.mem_flags.READ_ONLY
        or source.native.flags & cl.mem_flags.WRITE_ONLY
    )
