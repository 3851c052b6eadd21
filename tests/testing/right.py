"""A right backend with two devices, in parts that a wrong one can replace.

`Backend` is synchronous. `QueuedBackend` has streams, which run one step for each poll and
otherwise nothing until they must.
"""

import threading
from collections import deque

import numpy as np

from storage_core import backend as protocols
from storage_core._base.dtypes import NAMES


def submit(stream, work):
    if stream is None:
        work()
    else:
        stream.queue.append(work)


def move(target, source, stream):
    submit(stream, lambda: np.copyto(np.asarray(target), np.asarray(source)))


class Handle:
    def __init__(self, memory):
        self.native = memory
        self.nbytes = memory.nbytes

    def at(self, offset, nbytes):
        return self.native[offset : offset + nbytes]

    def write(self, offset, source, stream):
        move(self.at(offset, source.nbytes), source, stream)

    def read(self, offset, target, stream):
        move(target, self.at(offset, target.nbytes), stream)

    def copy_from(self, offset, source, source_offset, nbytes, stream):
        move(self.at(offset, nbytes), source.at(source_offset, nbytes), stream)

    def free(self):
        self.native[:] = 0xDD


class Pinned:
    def __init__(self, nbytes, misalignment=0):
        memory = np.empty(nbytes + 128, "uint8")
        self.view = memory[-memory.ctypes.data % 64 + misalignment :][:nbytes].data

    def free(self):
        self.view = None


class Capabilities:
    context = "the context"
    stage_from = None
    dtypes = frozenset(NAMES)

    def allocate(self, nbytes):
        return Pinned(nbytes)

    def call_as_current(self, function):
        return function()

    def decode_blocks(self, target, dtype, source, encoding):
        if encoding != "Q8_0":
            return NotImplemented
        blocks = np.frombuffer(source, [("scale", "f2"), ("codes", "i1", 32)])
        return self.put_product(target, dtype, blocks["codes"], blocks["scale"][:, None])

    def decode_scaled(self, target, dtype, source, encoding, scales, shape, block, origin):
        if not encoding.startswith("float8"):
            return NotImplemented
        rows, columns = ((origin[axis] + np.arange(shape[axis])) // block[axis] for axis in (0, 1))
        grid = np.frombuffer(scales, "f4")
        factors = grid[rows[:, None] * (columns[-1] + 1) + columns]
        return self.put_product(
            target, dtype, np.frombuffer(source, encoding).reshape(shape), factors
        )

    def put_product(self, target, dtype, codes, scales):
        with np.errstate(all="ignore"):
            target[:] = (codes.astype("f4") * scales.astype("f4")).astype(dtype).tobytes()

    def problem(self):
        return None

    def view(self, handle):
        return handle.native.data

    def adopt(self, buffer, nbytes):
        if not isinstance(buffer, np.ndarray):
            raise TypeError("not an array")
        if buffer.nbytes < nbytes:
            raise IndexError("too small")
        return Handle(buffer)

    def locate(self, handle):
        return "host", handle.native.ctypes.data

    def copy_peer(self, target, offset, source, source_offset, nbytes, stream):
        target.copy_from(offset, source, source_offset, nbytes, stream)

    def fill(self, target, offset, nbytes, pattern, stream):
        window = target.at(offset, nbytes)
        repeats = nbytes // len(pattern) + 1
        move(window, np.frombuffer(pattern * repeats, "uint8", window.nbytes), stream)

    def convert(self, target, offset, dtype, source, source_offset, source_dtype, count, stream):
        values = np.ndarray(count, source_dtype, source.native, source_offset)
        result = np.ndarray(count, dtype, target.native, offset)

        def work():
            with np.errstate(all="ignore"):
                result[:] = self.cast(values, dtype)

        submit(stream, work)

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
        def elements(handle, offset, strides):
            steps = [stride * itemsize for stride in strides]
            return np.ndarray(shape, f"V{itemsize}", handle.native, offset, steps)

        to = elements(target, offset, strides)
        move(to, elements(source, source_offset, source_strides), stream)

    def copy_batch(self, target, offsets, source, source_offsets, nbytes, stream):
        for offset, source_offset in zip(offsets.tolist(), source_offsets.tolist(), strict=True):
            move(target.at(offset, nbytes), source.at(source_offset, nbytes), stream)

    keeps_contents = True

    def map_for_writing(self, target, offset, nbytes, stream):
        if stream is not None:
            stream.synchronize()
        return memoryview(target.at(offset, nbytes))

    def unmap_written(self, target, view, stream):
        view.release()

    def cast(self, values, dtype):
        return values.astype(dtype)


class Event:
    def __init__(self, stream):
        self.stream = stream
        self.reached = False
        stream.queue.append(lambda: setattr(self, "reached", True))

    def done(self):
        waiting = len(self.stream.queue)
        self.stream.run(until=lambda: self.reached or len(self.stream.queue) < waiting)
        return self.reached

    def synchronize(self):
        self.stream.run(until=lambda: self.reached)


class Stream:
    def __init__(self, lock, event):
        self.native = self
        self.queue = deque()
        self._lock = lock
        self._event = event

    def record(self):
        return self._event(self)

    def wait(self, event):
        self.queue.append(event.synchronize)

    def synchronize(self):
        self.run(until=lambda: False)

    def run(self, until):
        with self._lock:
            while self.queue and not until():
                self.queue.popleft()()


class Streams:
    def __init__(self, new_stream):
        self._new_stream = new_stream
        self.all = []

    def create(self):
        self.all.append(stream := self._new_stream())
        return stream

    default = create

    def wrap(self, native):
        if native not in self.all:
            raise ValueError("not a stream of this device")
        return native

    def synchronize(self):
        for stream in self.all:
            stream.synchronize()


class Backend:
    api_version = 1
    handle = Handle
    capabilities = Capabilities

    def devices(self):
        return [protocols.DeviceInfo("first"), protocols.DeviceInfo("second")]

    def allocate(self, index, nbytes):
        return self.handle(np.full(nbytes, 0xCC, "uint8"))

    def capability(self, index, protocol):
        lacking = (protocols.Streams, protocols.DLPack, protocols.StreamObjects, protocols.HostWait)
        return None if protocol in lacking else self.capabilities()


class QueuedBackend(Backend):
    event = Event
    stream = Stream
    streams = Streams

    def __init__(self):
        self._lock = threading.RLock()

    def capability(self, index, protocol):
        if protocol is protocols.Streams:
            return self.streams(lambda: self.stream(self._lock, self.event))
        return None if protocol is protocols.HostMemory else super().capability(index, protocol)


class SmallBackend(Backend):
    """One device, which holds exactly what it states."""

    room = 16 * 2**20

    def devices(self):
        return [protocols.DeviceInfo("small", SmallBackend.room, SmallBackend.room // 4)]

    def allocate(self, index, nbytes):
        if nbytes > self.room:
            return self.refuse()
        self.room -= nbytes
        handle = super().allocate(index, nbytes)
        handle.free = lambda: self.release(nbytes)
        return handle

    def refuse(self):
        raise MemoryError("full")

    def release(self, nbytes):
        self.room += nbytes
