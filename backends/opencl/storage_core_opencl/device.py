"""One open device. It has a context to itself, so any queue in that context is one of its own."""

import pyopencl as cl

from storage_core_opencl.compiler import Compiler
from storage_core_opencl.streams import Streams


class Device:
    """What the capabilities of one device share. It is also the `Runtime` capability."""

    def __init__(self, native: cl.Device) -> None:
        self.native = native
        self.context = cl.Context([native])
        self.compiler = Compiler(self.context)
        self.streams = Streams(self.context)
        self.shares_host_memory = shares_host_memory(native)
        self.claims: dict[tuple[int, int], object] = {}  # Where `PeerCopy` has a mapping open.
        self._committer = None if self.shares_host_memory else cl.CommandQueue(self.context)

    def allocate(self, nbytes: int) -> cl.Buffer:
        buffer = cl.Buffer(self.context, cl.mem_flags.READ_WRITE, nbytes)
        # A card's driver may take the memory only at first use, so use it now: a full device is
        # then refused here, where the core can make room. The queue has no other work to wait for.
        if self._committer is not None:
            try:
                cl.enqueue_fill_buffer(self._committer, buffer, b"\0", 0, 1).wait()
            except BaseException:
                buffer.release()
                raise
        return buffer


def shares_host_memory(device: cl.Device) -> bool:
    try:
        return bool(device.host_unified_memory)
    except cl.Error:  # OpenCL 2.0 deprecated the query.
        return bool(device.type & cl.device_type.CPU)
