"""One piece of a device's memory, and the notes on it that outlive any one owner."""

from __future__ import annotations

from typing import Any, NamedTuple
from weakref import WeakSet

from storage_core.backend import StorageHandle
from storage_core.forks import inherited_error
from storage_core.memory.engine import Engine, Fence, Queue
from storage_core.memory.lifetimes import Lease


class Mark(NamedTuple):
    """Queued work that reads or writes the bytes from `start` to `end` until its fence."""

    start: int
    end: int
    write: bool
    fence: Fence


class Writer(NamedTuple):
    """A user's open `native` block, which may queue writes to those bytes at any moment."""

    start: int
    end: int
    queue: Queue


class Guard:
    """A thread's right to read or write the bytes of `block` from `start` to `end`."""

    __slots__ = ("block", "end", "start", "thread", "write")

    def __init__(self, block: Block, start: int, end: int, write: bool, thread: int) -> None:
        if block.pinned_for is not None and block.pinned_for.inherited:
            raise inherited_error(f"Memory pinned for {block.pinned_for.device}")
        self.block = block
        self.start = start
        self.end = end
        self.write = write
        self.thread = thread


class Block:
    """A handle that never moves or resizes.

    Attributes:
        owner: What a pool frees in the end or, for foreign memory, what keeps it alive.
        foreign: Whether someone else allocated it. If so, it is never pooled or freed.
        lease: What returns a pooled block when its latest allocation is freed.
        address: The host address, once known.
        pinned_for: The device that page-locked this host memory.
        arrays: The live exports of pinned memory, which rule out a copy in the background.
        exported: Whether another library has had this device memory, and may still use it.
    """

    __slots__ = (
        "address",
        "arrays",
        "exported",
        "foreign",
        "guards",
        "handle",
        "lease",
        "marks",
        "owner",
        "pinned_for",
        "size",
        "writers",
    )

    lease: Lease

    def __init__(
        self,
        handle: StorageHandle,
        size: int,
        owner: Any,
        *,
        foreign: bool = False,
        pinned_for: Engine | None = None,
    ) -> None:
        self.handle = handle
        self.size = size
        self.owner = owner
        self.foreign = foreign
        self.address: int | None = None
        self.pinned_for = pinned_for
        self.arrays: WeakSet[object] | None = None if pinned_for is None else WeakSet()
        self.exported = False
        self.marks: tuple[Mark, ...] = ()
        self.writers: list[Writer] = []
        self.guards: list[Guard] = []

    def is_idle(self) -> bool:
        """Say whether all work on a block that nobody owns has ended."""
        if all(mark.fence.done() for mark in self.marks):
            self.marks = ()
        return not self.marks
