"""A backend with most capabilities, in which a NumPy array stands in for the device's memory.

`CapableBackend` finishes each call before it returns. `QueuedBackend` has streams, each of which is
one worker thread. A real event must also raise from `done` and `synchronize` if its work failed.

    storage-core check --backend npu_backend:CapableBackend
"""

import mmap
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from storage_core import backend


class Handle:
    def __init__(self, memory):
        self.native = memory  # what kernels get as `v.buffer`
        self.nbytes = memory.nbytes  # at least what was asked for

    def write(self, offset, source, stream):
        self.native[offset : offset + source.nbytes] = source

    def read(self, offset, target, stream):
        target[:] = self.native[offset : offset + target.nbytes]

    def copy_from(self, offset, source, source_offset, nbytes, stream):
        self.native[offset : offset + nbytes] = source.native[source_offset:][:nbytes]

    def free(self):
        del self.native


class NpuBackend:
    api_version = 1

    def devices(self):
        return [backend.DeviceInfo("first NPU"), backend.DeviceInfo("second NPU")]

    def allocate(self, index, nbytes):
        return Handle(np.empty(nbytes, "uint8"))


class NpuFill:
    def fill(self, target, offset, nbytes, pattern, stream):
        if len(set(pattern)) > 1:
            return NotImplemented  # this device has only memset
        target.native[offset : offset + nbytes] = pattern[0]
        return None


class NpuConvert:
    dtypes = frozenset({"int16", "float32"})

    def convert(self, target, offset, dtype, source, source_offset, source_dtype, count, stream):
        if (source_dtype, dtype) != ("int16", "float32"):
            return NotImplemented
        values = np.ndarray(count, source_dtype, source.native, source_offset)
        np.ndarray(count, dtype, target.native, offset)[:] = values
        return None


class NpuStridedCopy:
    def copy_strided(
        self,
        target,
        offset,
        strides,
        source,
        source_offset,
        source_strides,
        itemsize,
        shape,
        stream,
    ):
        def elements(handle, first, strides):
            steps = [stride * itemsize for stride in strides]
            return np.ndarray(shape, f"V{itemsize}", handle.native, first, steps)

        elements(target, offset, strides)[...] = elements(source, source_offset, source_strides)


class NpuBatchCopy:
    def copy_batch(self, target, offsets, source, source_offsets, nbytes, stream):
        within = np.arange(nbytes)
        target.native[offsets[:, None] + within] = source.native[source_offsets[:, None] + within]


class NpuPeerCopy:
    def copy_peer(self, target, offset, source, source_offset, nbytes, stream):
        target.native[offset : offset + nbytes] = source.native[source_offset:][:nbytes]


class NpuRuntime:
    context = np


class NpuCompiler:
    def problem(self):
        return None  # or "The driver builds no kernels (libnpucc is missing). Install npu-sdk."


class NpuHostMemory:
    def view(self, handle):
        return memoryview(handle.native)


class NpuWriteMapping:
    def map_for_writing(self, target, offset, nbytes, stream):
        if stream is not None:
            stream.synchronize()
        return memoryview(target.native)[offset : offset + nbytes]

    def unmap_written(self, target, view, stream):
        view.release()


class NpuAdoption:
    def adopt(self, buffer, nbytes):
        if not isinstance(buffer, np.ndarray):
            raise TypeError(f"expected an ndarray, got {type(buffer).__name__}")
        if buffer.nbytes < nbytes:
            raise IndexError(f"the buffer has only {buffer.nbytes} bytes")
        return Handle(np.frombuffer(buffer, "uint8"))

    def locate(self, handle):
        return "npu", handle.native.ctypes.data


class PinnedBlock:
    def __init__(self, nbytes):
        self.view = memoryview(mmap.mmap(-1, nbytes))  # a real driver locks these pages

    def free(self):
        del self.view


class NpuPinning:
    stage_from = None

    def allocate(self, nbytes):
        return PinnedBlock(nbytes)


class CapableBackend(NpuBackend):
    def capability(self, index, protocol):
        implementation = {
            backend.Fill: NpuFill,
            backend.Convert: NpuConvert,
            backend.StridedCopy: NpuStridedCopy,
            backend.BatchCopy: NpuBatchCopy,
            backend.PeerCopy: NpuPeerCopy,
            backend.Runtime: NpuRuntime,
            backend.Compiler: NpuCompiler,
            backend.HostMemory: NpuHostMemory,
            backend.WriteMapping: NpuWriteMapping,
            backend.Adoption: NpuAdoption,
            backend.Pinning: NpuPinning,
        }.get(protocol)
        return implementation and implementation()


class Event:
    def __init__(self, future):
        self.done, self.synchronize = future.done, future.result


class Stream:
    def __init__(self):
        self.native = ThreadPoolExecutor(1)  # what kernels get as `v.stream`

    def record(self):
        return Event(self.native.submit(lambda: None))

    def wait(self, event):  # the event may be from any device of this backend
        self.native.submit(event.synchronize)

    def synchronize(self):
        self.record().synchronize()


class NpuStreams:
    def __init__(self):
        self.streams = {}

    def create(self):
        stream = Stream()
        self.streams[stream.native] = stream
        return stream

    default = create

    def wrap(self, native):
        if native not in self.streams:
            raise ValueError(f"{native!r} is not a stream of this device")
        return self.streams[native]

    def synchronize(self):
        for stream in list(self.streams.values()):
            stream.synchronize()


class QueuedHandle(Handle):
    def write(self, offset, source, stream):
        stream.native.submit(super().write, offset, source, None)

    def read(self, offset, target, stream):
        stream.native.submit(super().read, offset, target, None)

    def copy_from(self, offset, source, source_offset, nbytes, stream):
        stream.native.submit(super().copy_from, offset, source, source_offset, nbytes, None)


class QueuedBackend(NpuBackend):
    def allocate(self, index, nbytes):
        return QueuedHandle(np.empty(nbytes, "uint8"))

    def capability(self, index, protocol):
        return NpuStreams() if protocol is backend.Streams else None
