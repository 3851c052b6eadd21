"""A device whose streams a test can stall, and which counts how the core waits for them."""

import sys
import threading
import weakref
from collections import deque

import numpy as np

from storage_core import backend
from tests.testing import right


class Stall:
    """Stops a stream until `end`. A blocking wait is noted, and ends it after `patience` s."""

    def __init__(self, stream, patience):
        self.was_waited_for = False
        self._over, self._patience = threading.Event(), patience
        stream.queue.append(self)

    def end(self):
        self._over.set()

    def done(self):
        return self._over.is_set()

    def synchronize(self):
        if not self.done():
            self.was_waited_for = True
            self._over.wait(self._patience)
            self.end()


class Event:
    def __init__(self, stream):
        self._stream, self._position = stream, stream.finished + len(stream.queue)

    def done(self):
        return self._stream.advance(self._position, block=False)

    def synchronize(self):
        self._stream.advance(self._position, block=True)


class Stream:
    """Runs its queue when it is asked about it. An item is work, a Stall or another's Event."""

    def __init__(self, device):
        self.native, self.queue, self.finished = self, deque(), 0
        self._device = device

    def record(self):
        self._device.events.add(event := Event(self))
        return event

    def wait(self, event):
        self.queue.append(event)

    def synchronize(self):
        self.advance(self.finished + len(self.queue), block=True)

    def advance(self, position, *, block):
        with self._device.lock:
            while self.finished < position:
                item = self.queue[0]
                if callable(item):
                    item()
                elif block:
                    item.synchronize()
                elif not item.done():
                    return False
                self.queue.popleft()
                self.finished += 1
        return True


class Handle(right.Handle):
    def __init__(self, device, nbytes):
        super().__init__(np.empty(nbytes, "uint8"))
        self._device = device
        device.reserved += nbytes
        device.most_reserved = max(device.most_reserved, device.reserved)

    def write(self, offset, source, stream):
        self._device.last_upload = np.asarray(source).ctypes.data
        if self._device.moves_bytes:
            super().write(offset, source, stream)
        else:
            stream.queue.append(lambda: None)

    def free(self):
        self._device.reserved -= self.nbytes
        self.native = None


class StallingDevice:
    """Installs itself as a backend with streams, pinning and a fill.

    Attributes:
        name: The device.
        events: The events that something still holds.
        reserved: The bytes of the blocks that are not freed, and `most_reserved` their peak.
        last_upload: The host address from which the latest upload reads.
        moves_bytes: If False, uploads and fills touch no pages, so large ones are cheap.
    """

    api_version = 1

    def __init__(self, install_backend, *, moves_bytes=True):
        self.lock, self.events = threading.RLock(), weakref.WeakSet()
        self.reserved = self.most_reserved = 0
        self.last_upload, self.moves_bytes = None, moves_bytes
        self._streams = right.Streams(lambda: Stream(self))
        self.name = f"{install_backend(lambda: self)}:0"
        self._stalls = []

    def stall(self, stream=None, *, patience=0):
        """Stall a `storage_core.Stream` or, once the device has been used, its default stream."""
        self._stalls.append(Stall(stream.native if stream else self._streams.all[0], patience))
        return self._stalls[-1]

    def resume(self):
        for stall in self._stalls:
            stall.end()

    def devices(self):
        return [backend.DeviceInfo("stalling")]

    def allocate(self, index, nbytes):
        return Handle(self, nbytes)

    def capability(self, index, protocol):
        pinning = right.Capabilities()
        offered = {backend.Streams: self._streams, backend.Pinning: pinning, backend.Fill: self}
        return offered.get(protocol)

    def fill(self, target, offset, nbytes, pattern, stream):
        if self.moves_bytes:
            right.Capabilities().fill(target, offset, nbytes, pattern, stream)
        else:
            stream.queue.append(lambda: None)


def count_calls(function):
    """Count the calls that Python's profiler sees this thread make within `function`."""
    seen = []
    previous = sys.getprofile()
    sys.setprofile(lambda frame, event, argument: seen.append(event))
    try:
        function()
    finally:
        sys.setprofile(previous)
    return seen.count("call") + seen.count("c_call")
