"""The shared kernels, and the driver's own commands for small work or with no compiler."""

import pyopencl as cl

# `cl.enqueue_copy` ends here, and takes twice as long as this call to find that out.
from pyopencl._cl import _enqueue_copy_buffer_rect
from storage_core_gpu.kernels import DECLINED, Kernels, Outcome

from storage_core_opencl.buffers import Handle
from storage_core_opencl.device import Device
from storage_core_opencl.errors import may_run_out_of_memory, raise_if_out_of_memory
from storage_core_opencl.launcher import Launcher
from storage_core_opencl.rectangles import Rectangle, rectangle_of
from storage_core_opencl.streams import Stream

# A shorter fill is not worth compiling for.
_KERNEL_FILLS_FROM = 64 << 20
# From 2 GiB the driver's fill hangs on NVIDIA's OpenCL, and is wrong on Apple's (pyopencl#395).
_LONGEST_FILL = 1 << 30


class OpenCLKernels(Kernels):
    """The kernel capabilities of one device."""

    def __init__(self, device: Device) -> None:
        super().__init__(Launcher(device))

    @may_run_out_of_memory
    def fill(
        self, target: Handle, offset: int, nbytes: int, pattern: bytes, stream: Stream
    ) -> None:
        if (
            nbytes >= _KERNEL_FILLS_FROM
            and super().fill(target, offset, nbytes, pattern, stream) is None
        ):
            return
        for done in range(0, nbytes, _LONGEST_FILL):
            length = min(nbytes - done, _LONGEST_FILL)
            cl.enqueue_fill_buffer(
                stream.queue.native, target.native, pattern, offset + done, length
            )

    def copy_strided(
        self,
        target: Handle,
        offset: int,
        strides: tuple[int, ...],
        source: Handle,
        source_offset: int,
        source_strides: tuple[int, ...],
        itemsize: int,
        shape: tuple[int, ...],
        stream: Stream,
    ) -> Outcome:
        rectangle = rectangle_of(itemsize, shape, strides, source_strides)
        if (
            rectangle is not None
            and rectangle.is_small
            and _copy_rectangle(target, offset, source, source_offset, rectangle, stream)
        ):
            return None
        outcome = super().copy_strided(
            target, offset, strides, source, source_offset, source_strides, itemsize, shape, stream
        )
        if outcome is None or (
            rectangle is not None
            and _copy_rectangle(target, offset, source, source_offset, rectangle, stream)
        ):
            return None
        return DECLINED


def _copy_rectangle(
    target: Handle,
    offset: int,
    source: Handle,
    source_offset: int,
    rectangle: Rectangle,
    stream: Stream,
) -> bool:
    """Queue the copy, and say whether the driver took it."""
    _, further, source_further, region, pitches, source_pitches = rectangle
    try:
        _enqueue_copy_buffer_rect(
            stream.queue.native,
            source.native,
            target.native,
            (source_offset + source_further, 0, 0),
            (offset + further, 0, 0),
            region,
            source_pitches,
            pitches,
        )
    except cl.Error as error:
        # Within one buffer, OpenCL wants equal pitches and may see interleaved rows as overlap.
        # Some drivers also count the gap after the last row as part of the copy.
        if error.code in (cl.status_code.INVALID_VALUE, cl.status_code.MEM_COPY_OVERLAP):
            return False
        raise_if_out_of_memory(error)
        raise
    return True
