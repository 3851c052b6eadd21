"""Block: one piece of a device's memory, and the work that is still queued on it.

The record of that work stays with the block when it returns to the pool, so its next owner is
ordered after it.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right, insort
from typing import Any, TypeAlias
from weakref import ref

from storage_core._base import cython
from storage_core._base.locks import lock
from storage_core._device.context import DeviceContext
from storage_core._device.streams import StreamEvent, StreamState
from storage_core.backend import StorageHandle
from storage_core.errors import BorrowError

PendingAccess: TypeAlias = tuple[int, int, bool, StreamState]
"""Queued work: the start and end of its bytes, whether it writes them, and its stream."""


class Ranges:
    """The ranges of bytes that some objects can reach, each for as long as it lives."""

    def __init__(self) -> None:
        self._live: dict[ref[Any], tuple[int, int]] = {}
        self._dead: list[ref[Any]] = []
        self._starts: list[int] = []
        self._ends: list[int] = []

    def add(self, holder: object, low: int, high: int) -> None:
        with lock:
            self._forget_the_dead()
            insort(self._starts, low)
            insort(self._ends, high)
            self._live[ref(holder, self._dead.append)] = low, high

    def overlap(self, low: int, high: int) -> bool:
        with lock:
            self._forget_the_dead()
            return bisect_left(self._starts, high) > bisect_right(self._ends, low)

    def _forget_the_dead(self) -> None:
        while self._dead:
            low, high = self._live.pop(self._dead.pop())
            del self._ends[bisect_left(self._ends, high)]
            del self._starts[bisect_left(self._starts, low)]


@cython.no_gc
@cython.freelist(8)
@cython.cclass
class Block:
    """A backend's handle, which never moves or resizes.

    Attributes:
        size: How many bytes it has.
        requested: How many of them its present owner asked for.
        slack: How many it has beyond the size class of that request.
        owner: What the pool frees in the end or, for external memory, what keeps it alive.
            It is None once freed.
        external: Whether someone else allocated it. If so, it is never pooled or freed.
        address: The host address, once known.
        pinned_for: The device that page-locked this host memory.
        arrays: What the live arrays over pinned memory can reach, unseen by our guards.
        lease: What stands for the `owner` that `from_native` was given.
        exported: Whether another library has had this memory, and its kernels may still use it.
        pending: Each queued access, with the event that follows it. None if there is none.
        stream: The stream of all those accesses, or None if they are on several.
        prune_at: How long `pending` may grow before its finished accesses are looked for.
        needs_index: Whether an export should note its address, for an import to find it by.
        age: Orders the blocks in a cache by when they were dropped. It is 0 for any other.
    """

    __slots__ = ("__dict__", "watcher")  # See `lost_blocks`.

    def __init__(self, handle: StorageHandle, size: int, owner: Any, external: bool) -> None:
        self.handle = handle
        self.size = self.requested = size
        self.slack = 0
        self.needs_index = True
        self.owner = owner
        self.external = external
        self.address: int | None = None
        self.pinned_for: DeviceContext | None = None
        self.arrays: Ranges | None = None
        self.lease: ref[Any] | None = None
        self.exported = False
        self.pending: dict[PendingAccess, StreamEvent] | None = None
        self.stream: StreamState | None = None
        self.prune_at = self.age = 0

    def counted(self) -> int:
        """Return how many bytes the statistics count for its present owner."""
        return self.size - self.slack

    def events(self) -> list[StreamEvent]:
        """List the events that follow the queued work."""
        pending = self.pending
        return [] if pending is None else list(pending.values())

    def is_idle(self) -> bool:
        """Ask the driver whether all work has finished on a block that nobody owns."""
        for event in self.events():
            if not event.done():
                return False
        self.pending = self.stream = None
        return True

    def require_lease(self) -> object:
        """Return what keeps the owner of adopted memory alive, for as long as it is held."""
        lease = None if self.lease is None else self.lease()
        if lease is None:
            raise BorrowError("The memory is gone: its owner was collected along with it.")
        return lease

    def pin_for(self, context: DeviceContext) -> None:
        """Mark this as host memory that `context` has page-locked."""
        self.pinned_for = context
        self.arrays = Ranges()
