"""Block: one piece of a device's memory, and the work that is still queued on it.

The record of that work stays with the block when it returns to the pool, so its next owner is
ordered after it.
"""

from __future__ import annotations

from typing import Any, TypeAlias

from storage_core._base import cython
from storage_core._device.context import DeviceContext
from storage_core._device.streams import StreamEvent, StreamState
from storage_core.backend import StorageHandle

PendingAccess: TypeAlias = tuple[int, int, bool, StreamState]
"""Queued work: the start and end of its bytes, whether it writes them, and its stream."""


@cython.no_gc
@cython.cclass
class Block:
    """A backend's handle, which never moves or resizes.

    Attributes:
        size: How many bytes it has.
        requested: How many of them its present owner asked for.
        slack: How many it has beyond the size class of that request.
        owner: What the pool frees in the end or, for external memory, what keeps it alive.
        external: Whether someone else allocated it. If so, it is never pooled or freed.
        address: The host address, once known.
        pinned_for: The device that page-locked this host memory.
        arrays: The bytes that each live array over pinned memory can reach, unseen by our guards.
        exported: Whether another library has had this memory, and its kernels may still use it.
        pending: Each queued access, with the event that follows it. None if there is none.
        stream: The stream of all those accesses, or None if they are on several.
        prune_at: How long `pending` may grow before its finished accesses are looked for.
        needs_index: Whether an export should note its address, for an import to find it by.
        age: Orders the blocks in a cache by when they were dropped.
    """

    __slots__ = (
        "address",
        "age",
        "arrays",
        "exported",
        "external",
        "handle",
        "needs_index",
        "owner",
        "pending",
        "pinned_for",
        "prune_at",
        "requested",
        "size",
        "slack",
        "stream",
    )

    def __init__(self, handle: StorageHandle, size: int, owner: Any, external: bool) -> None:
        self.handle = handle
        self.size = self.requested = size
        self.slack = 0
        self.needs_index = True
        self.owner = owner
        self.external = external
        self.address: int | None = None
        self.pinned_for: DeviceContext | None = None
        self.arrays: dict[object, tuple[int, int]] | None = None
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

    def pin_for(self, context: DeviceContext) -> None:
        """Mark this as host memory that `context` has page-locked."""
        self.pinned_for = context
        self.arrays = {}
