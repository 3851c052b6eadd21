"""Right backends with DLPack, on streams that run nothing until they must.

`NumberedBackend` numbers its streams. `ObjectBackend` behaves like SYCL.
"""

import ctypes

import numpy as np

from storage_core import backend as protocols
from tests.testing import right

EXTENSION, ONE_API = 12, 14


class Exchange(right.Capabilities):
    def __init__(self, streams, number):
        self.streams, self.dl_device = streams, (self.dl_type(), number)

    def dl_type(self):
        return EXTENSION

    def adopt(self, buffer, nbytes):
        if isinstance(buffer, int):
            buffer = np.frombuffer((ctypes.c_uint8 * nbytes).from_address(buffer), "uint8")
        return super().adopt(buffer, nbytes)

    def address(self, handle):
        return handle.native.ctypes.data

    def index_of(self, address):
        return 0


class Numbers(Exchange):
    def stream_number(self, stream):
        return self.streams.all.index(stream)

    def numbered_stream(self, number):
        return self.streams.all[number or 0]


class Objects(Exchange):
    wait_on_host = True

    def stream_argument(self, stream):
        return stream

    def named_stream(self, argument):
        return self.streams.wrap(argument)


class NumberedBackend(right.QueuedBackend):
    exchange = Numbers

    def __init__(self):
        super().__init__()
        self._streams = super().capability(0, protocols.Streams)
        # An id that no other backend of the process has, since imports find their device by it.
        self._exchange = self.exchange(self._streams, id(self) // 16 % 2**31)

    def devices(self):
        return [protocols.DeviceInfo("only")]

    def capability(self, index, protocol):
        if protocol is protocols.Streams:
            return self._streams
        members = [name for name in vars(protocol) if not name.startswith("_")]
        offered = protocol is protocols.DLPack or hasattr(self._exchange, members[0])
        return self._exchange if offered and protocol is not protocols.HostMemory else None


class ObjectBackend(NumberedBackend):
    exchange = Objects
