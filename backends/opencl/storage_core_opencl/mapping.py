"""A range of a buffer, mapped into the host's address space."""

from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray


class Mapping:
    """Mapping and unmapping are queued work: `array` holds the data only between the two."""

    def __init__(
        self, queue: cl.CommandQueue, buffer: cl.Buffer, offset: int, nbytes: int, *, write: bool
    ) -> None:
        # PyOpenCL's stubs describe neither a union of flags nor what this call returns.
        access: Any = cl.map_flags.READ | (cl.map_flags.WRITE if write else 0)
        result: Any = cl.enqueue_map_buffer(
            queue, buffer, access, offset, (nbytes,), np.dtype(np.uint8), is_blocking=False
        )
        self.array: NDArray[np.uint8] = result[0]
        self.mapped: cl.Event = result[1]
        self._region = result[0].base

    def unmap(self) -> cl.Event:
        unmapped: cl.Event = self._region.release()
        return unmapped
