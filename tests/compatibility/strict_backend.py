"""A backend as it could be written for the release, with all ten capabilities.

It accepts only what the release promised. It is frozen: when it objects, mend the core.
Its memory is the host's, named by address, and its streams run their work at once.
"""

import ctypes
import itertools

import ml_dtypes  # noqa: F401  (registers its dtypes with NumPy)
import numpy as np

from storage_core import backend
from tests.compatibility.originals import DTYPES

ITEM_SIZES = (1, 2, 4, 8, 16)
DL_EXTENSION_DEVICE = 12

objections = []
"""Every broken promise, since the core may catch the exception and fall back."""

_live = set()
_streams = {}
_stream_numbers = itertools.count(3)


def require(condition, promise):
    if not condition:
        objections.append(promise)
        raise AssertionError(f"The release promised: {promise}")


def require_flat(memory):
    is_flat = type(memory) is memoryview and (memory.ndim, memory.itemsize) == (1, 1)
    require(is_flat and memory.contiguous, "host memory is a flat memoryview of bytes")


def require_apart(first, second):
    require(not np.may_share_memory(first, second), "source and target never overlap")


def require_stream(stream, handle):
    require(type(stream) is Stream and stream.index == handle.index, "a stream of this device")


def aligned_bytes(nbytes):
    require(type(nbytes) is int and nbytes > 0, "a size is a positive int")
    memory = np.empty(nbytes + 64, "uint8")
    return memory[-memory.ctypes.data % 64 :][:nbytes]


def window(handle, offset, nbytes):
    require(type(handle) is Handle and handle.memory is not None, "a live handle of this backend")
    require(type(offset) is type(nbytes) is int, "offsets and sizes are ints")
    require(0 <= offset < offset + nbytes <= handle.nbytes, "ranges are non-empty and in bounds")
    return handle.memory[offset : offset + nbytes]


class Handle:
    __slots__ = ("index", "memory", "native", "nbytes")

    def __init__(self, index, memory):
        self.index, self.memory = index, memory
        self.native, self.nbytes = memory.ctypes.data, memory.nbytes

    def write(self, offset, source, stream, /):
        require_flat(source)
        require_stream(stream, self)
        window(self, offset, source.nbytes)[:] = source

    def read(self, offset, target, stream, /):
        require_flat(target)
        require_stream(stream, self)
        np.asarray(target)[:] = window(self, offset, target.nbytes)

    def copy_from(self, offset, source, source_offset, nbytes, stream, /):
        to, origin = window(self, offset, nbytes), window(source, source_offset, nbytes)
        require(source.index == self.index, "copy_from stays on one device")
        require_apart(to, origin)
        require_stream(stream, self)
        to[:] = origin

    def free(self):
        require(self in _live, "only allocated handles are freed, once each")
        _live.remove(self)
        self.memory = None


class Pinned:
    def __init__(self, nbytes):
        self.view = aligned_bytes(nbytes).data

    def free(self):
        require(self.view is not None, "pinned memory is freed once")
        self.view = None


class Event:
    def done(self):
        return True

    def synchronize(self):
        pass


class Stream:
    def __init__(self, index):
        self.index, self.native = index, next(_stream_numbers)
        _streams[self.native] = self

    def record(self):
        return Event()

    def wait(self, event, /):
        require(type(event) is Event, "a stream waits for events of its own backend")

    def synchronize(self):
        pass


class Capabilities:
    context = "the context"
    stage_from = 2**20

    def __init__(self, index):
        self.index, self.dl_device = index, (DL_EXTENSION_DEVICE, index)

    def create(self):
        return Stream(self.index)

    default = create

    def wrap(self, native, /):
        if type(native) is not int or native not in _streams:
            raise ValueError("not a stream")
        return _streams[native]

    def synchronize(self):
        pass

    def view(self, handle, /):
        return window(handle, 0, handle.nbytes).data

    def allocate(self, nbytes, /):
        return Pinned(nbytes)

    def adopt(self, buffer, nbytes, /):
        if type(buffer) is not int:
            raise TypeError("not an address")
        memory = (ctypes.c_uint8 * nbytes).from_address(buffer)
        return Handle(self.index, np.frombuffer(memory, "uint8"))

    def locate(self, handle, /):
        return "host", handle.native

    def address(self, handle, /):
        return handle.native

    def index_of(self, address, /):
        for handle in list(_live):
            if 0 <= address - handle.native < handle.nbytes:
                return handle.index
        raise ValueError("not an address of this backend")

    def stream_number(self, stream, /):
        return stream.native

    def numbered_stream(self, number, /):
        require(number != -1, "numbered_stream is never given -1")
        return self.create() if number is None else self.wrap(number)

    def copy_peer(self, target, offset, source, source_offset, nbytes, stream, /):
        require(target.index == self.index != source.index, "a peer is another device")
        require_stream(stream, target)
        window(target, offset, nbytes)[:] = window(source, source_offset, nbytes)

    def fill(self, target, offset, nbytes, pattern, stream, /):
        require(type(pattern) is bytes and len(pattern) in ITEM_SIZES, "a pattern is one element")
        require(offset % len(pattern) == nbytes % len(pattern) == 0, "a pattern divides its range")
        require_stream(stream, target)
        window(target, offset, nbytes).view(f"V{len(pattern)}")[:] = np.void(pattern)

    def convert(self, target, offset, dtype, source, source_offset, source_dtype, count, stream, /):
        def elements(handle, start, name):
            require(type(name) is str and name in DTYPES, f"one of the 17 dtypes, not {name!r}")
            itemsize = np.dtype(name).itemsize
            require(start % itemsize == 0, "an offset is a multiple of its item size")
            return window(handle, start, count * itemsize).view(name)

        to, origin = elements(target, offset, dtype), elements(source, source_offset, source_dtype)
        require(dtype != source_dtype, "a conversion has two different dtypes")
        require_apart(to, origin)
        require_stream(stream, target)
        with np.errstate(all="ignore"):
            to[:] = origin.astype(dtype)

    def gather(self, target, offset, source, source_offset, itemsize, shape, strides, stream, /):
        require(itemsize in ITEM_SIZES, "an item has 1, 2, 4, 8 or 16 bytes")
        require(offset % itemsize == source_offset % itemsize == 0, "items divide both offsets")
        require(type(shape) is type(strides) is tuple, "shape and strides are tuples")
        require(1 <= len(shape) == len(strides) <= 64 and min(shape) > 1, "1 to 64 long axes")
        pairs = itertools.pairwise(zip(shape, strides, strict=True))
        require(all(outer != n * inner for (_, outer), (n, inner) in pairs), "axes are merged")
        require_stream(stream, target)
        steps = [stride * itemsize for stride in strides]
        origin = np.ndarray(shape, f"V{itemsize}", source.memory, source_offset, steps)
        to = window(target, offset, origin.nbytes).view(origin.dtype).reshape(shape)
        require(not np.shares_memory(to, origin), "source and target never overlap")
        to[...] = origin


class StrictBackend:
    """Device 0 has every capability. Device 1 lacks HostMemory, as a graphics card does."""

    api_version = 1

    def devices(self):
        return [backend.DeviceInfo("unified"), backend.DeviceInfo("discrete")]

    def allocate(self, index, nbytes, /):
        _live.add(handle := Handle(index, aligned_bytes(nbytes)))
        return handle

    def capability(self, index, protocol, /):
        offered = (
            *(backend.Runtime, backend.Streams, backend.Pinning, backend.Adoption),
            *(backend.PeerCopy, backend.DLPack, backend.Fill, backend.Convert, backend.Gather),
        )
        if protocol in offered or (protocol is backend.HostMemory and index == 0):
            return Capabilities(index)
        return None
