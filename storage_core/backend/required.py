"""The six methods of a complete backend, and the types in their signatures.

A protocol gains no required members: new behaviour arrives as a new capability.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

# Type checkers see a read-only property. A real one would stop a subclass from assigning it.
if TYPE_CHECKING:
    attribute = property
else:
    from functools import cached_property as attribute

API_VERSION = 1
"""The version of the protocol that this module describes."""


@dataclass(frozen=True)
class DeviceInfo:
    """What a backend knows about one of its devices.

    Attributes:
        name: A name for people to read.
        total_bytes: The size of the device's memory. An eighth of it bounds the cache.
        max_allocation: The largest block. The core refuses more without asking the backend.
    """

    name: str
    total_bytes: int | None = None
    max_allocation: int | None = None


class Event(Protocol):
    """A point in a stream. The core simply drops an event that it no longer needs."""

    def done(self) -> bool:
        """Say, without waiting, whether the work before this point has ended.

        Raise if that work failed.
        """

    def synchronize(self) -> None:
        """Wait for the work before this point, and raise if it failed."""


class Stream(Protocol):
    """An in-order queue of work on one device, used from any thread.

    The core drops a stream only when it has no further use for it; work may still be queued.
    """

    @attribute
    def native(self) -> object:
        """The runtime's own object, which users see as `v.stream` and `Stream.native`."""

    def record(self) -> Event:
        """Mark the end of all work queued so far, including the user's own on `native`.

        The event must complete without any further call on the stream.
        """

    def wait(self, event: Any) -> None:
        """Hold later work back until `event`, which is from any device of this backend.

        Where the runtime cannot express that, wait on the host.
        """

    def synchronize(self) -> None:
        """Wait for all work queued so far."""


class StorageHandle(Protocol):
    """One untyped allocation, which keeps its runtime alive.

    Offsets are bytes. Ranges are non-empty and in bounds, and memoryviews are flat, contiguous
    bytes. Calls come from any thread, at the same time, even on disjoint ranges of one handle.

    Without the `Streams` capability, `stream` is None and each call is complete on return. With
    it, a call only has to queue its work: the core waits where it must, and keeps host buffers
    alive until their copy ends.

    Any call may raise MemoryError, upon which the core empties its cache and repeats the call.
    Parameters that receive the backend's own handles and streams are typed `Any`, so that an
    implementation can name its own classes.
    """

    @attribute
    def nbytes(self) -> int:
        """The size of the allocation: at least what was asked for."""

    @attribute
    def native(self) -> object:
        """The runtime's own object, which users see as `v.buffer`."""

    def write(self, offset: int, source: memoryview, stream: Any) -> None:
        """Copy all of `source`, which may be read-only, to `offset`."""

    def read(self, offset: int, target: memoryview, stream: Any) -> None:
        """Fill all of `target` with the bytes at `offset`."""

    def copy_from(
        self, offset: int, source: Any, source_offset: int, nbytes: int, stream: Any
    ) -> None:
        """Copy from a handle on the same device, possibly this one. The ranges never overlap."""

    def free(self) -> None:
        """Give the memory back. Called once, after all work on the handle has ended."""


class Backend(Protocol):
    """One kind of device. The entry point names the class, which is called with no arguments.

    A backend may also define `capability(index, protocol)`, returning the device's implementation
    of that protocol or None. The core asks once for each device and protocol.
    """

    @attribute
    def api_version(self) -> int:
        """The protocol version that the backend was written for: 1."""

    def devices(self) -> Sequence[DeviceInfo]:
        """List the devices by index, or raise an exception that says why there are none."""

    def allocate(self, index: int, nbytes: int) -> StorageHandle:
        """Allocate uninitialised memory, bypassing any pool. Raise MemoryError when full."""
