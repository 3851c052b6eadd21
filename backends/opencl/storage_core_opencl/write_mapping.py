"""The `WriteMapping` capability, for devices whose memory is the host's."""

from typing import Any

import numpy as np
import pyopencl as cl

from storage_core_opencl.buffers import Handle
from storage_core_opencl.errors import may_run_out_of_memory
from storage_core_opencl.streams import Stream


class WriteMapping:
    """A card would copy the range at the unmap, and no faster than from pinned memory."""

    keeps_contents = True

    @may_run_out_of_memory
    def map_for_writing(
        self, target: Handle, offset: int, nbytes: int, stream: Stream
    ) -> memoryview:
        # PyOpenCL's stubs do not describe what this call returns.
        mapped: Any = cl.enqueue_map_buffer(
            stream.queue.native,
            target.native,
            cl.map_flags.WRITE,
            offset,
            (nbytes,),
            np.dtype(np.uint8),
            is_blocking=True,
        )
        return memoryview(mapped[0])

    @may_run_out_of_memory
    def unmap_written(self, target: Handle, view: memoryview, stream: Stream) -> None:
        array: Any = view.obj
        array.base.release(stream.queue.native)
