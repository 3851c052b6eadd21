"""Page-locked host memory, which in OpenCL is an ALLOC_HOST_PTR buffer that stays mapped."""

import pyopencl as cl
from storage_core_gpu.host import host_address

from storage_core_opencl.device import Device
from storage_core_opencl.errors import may_run_out_of_memory
from storage_core_opencl.mapping import Mapping

_ALIGNMENT = 64
_STAGE_FROM = 16 << 20


class PinnedHandle:
    """One mapped buffer."""

    def __init__(self, queue: cl.CommandQueue, nbytes: int) -> None:
        padded = nbytes + _ALIGNMENT - 1  # OpenCL does not promise to align a mapping.
        self._buffer = cl.Buffer(queue.context, cl.mem_flags.ALLOC_HOST_PTR, padded)
        self._mapping = Mapping(queue, self._buffer, 0, padded, write=True)
        self._mapping.mapped.wait()
        start = -host_address(self._mapping.array) % _ALIGNMENT
        self.view = self._mapping.array[start : start + nbytes].data

    def free(self) -> None:
        self._mapping.unmap().wait()
        self._buffer.release()


class Pinning:
    """The `Pinning` capability."""

    def __init__(self, device: Device) -> None:
        # Mapping has a queue to itself, so that allocating never waits for anyone's work.
        self._queue = cl.CommandQueue(device.context)
        # Where the device's memory is the host's, staging only adds a copy.
        self.stage_from = None if device.shares_host_memory else _STAGE_FROM

    @may_run_out_of_memory
    def allocate(self, nbytes: int) -> PinnedHandle:
        return PinnedHandle(self._queue, nbytes)
