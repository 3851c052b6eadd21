"""The lease of a block, and windows on it.

Views, exports and pending copies all own the allocation, and its block returns after the last.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from storage_core.builtin.meta import MetaHandle
from storage_core.dtypes import NDArray
from storage_core.memory.block import Block
from storage_core.memory.lifetimes import Lease, hidden_from_collector, new_token
from storage_core.memory.place import Place, host

watchers: list[Callable[[Allocation], None]] = []
"""Called with each new allocation from a pool."""

# Zero-length work never reaches a backend, so this one handle serves every device.
_NO_MEMORY = MetaHandle(0)
_RELEASED = Block(_NO_MEMORY, 0, None)


class Allocation:
    """A block on a device, for as long as anything refers to this object.

    As a context manager it is scratch memory, released at the end of the block.

    Attributes:
        tally: Held by each Storage and export and by nothing else, so that its reference count
            is theirs.
    """

    __slots__ = ("__weakref__", "_token", "block", "place", "tally")

    def __init__(self, place: Place, block: Block, home: deque[Lease] | None = None) -> None:
        self._token = None
        if home is not None:
            # Freeing the token returns the block. A `__del__` would run too early in a cycle.
            self._token = token = new_token()
            lease = Lease(token, home.append)
            lease.block = block
            block.lease = lease
        self.place = place
        self.block = block
        self.tally = object()

    def release(self) -> None:
        """Return the block now. A held exception's frames would otherwise keep it."""
        if self._token is not None:
            self.block = _RELEASED
            self._token = None

    def __enter__(self) -> Allocation:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def memory(self) -> memoryview:
        """Return all the bytes of a block that the host can address."""
        place = self.place
        assert place.host_memory is not None
        return place.engine.attempt(place.host_memory.view, self.block.handle)

    def address(self) -> int:
        """Return where the host finds the first byte."""
        block = self.block
        if block.address is None:
            memory = self.memory() if block.size else b""
            block.address = address_of(np.frombuffer(memory, np.uint8))
        return block.address

    def position(self) -> tuple[Hashable, int]:
        """Return an address space and the first byte within it, to compare with another's."""
        place = self.place
        if place.is_host:
            return None, self.address()
        if place.adoption is None or not self.block.size:
            return self.block, 0
        return place.engine.attempt(place.adoption.locate, self.block.handle)


class Span(NamedTuple):
    """A range of bytes in an allocation."""

    allocation: Allocation
    start: int
    nbytes: int

    def part(self, offset: int, most: int) -> Span:
        """Return up to `most` bytes from `offset` on."""
        return Span(self.allocation, self.start + offset, min(most, self.nbytes - offset))

    def memory(self) -> memoryview:
        return self.allocation.memory()[self.start : self.start + self.nbytes]

    def distance_from(self, other: Span) -> int | None:
        """Return how far after `other` this span starts if the two overlap, or else None."""
        mine, theirs = self.allocation, other.allocation
        distance = self.start - other.start
        if mine is not theirs:
            if not (mine.block.foreign or theirs.block.foreign) or mine.place is not theirs.place:
                return None
            (space, first), (other_space, other_first) = mine.position(), theirs.position()
            if space != other_space:
                return None
            distance += first - other_first
        return distance if -self.nbytes < distance < other.nbytes else None


def address_of(array: NDArray) -> int:
    # `array.ctypes` imports a module, which fails in a finalizer at interpreter exit.
    address: int = array.__array_interface__["data"][0]
    return address


def allocate(place: Place, nbytes: int) -> Allocation:
    if not nbytes:
        return Allocation(place, Block(_NO_MEMORY, 0, None))
    if place.engine.keepers:
        place.engine.sweep()
    pool = place.pool
    allocation = Allocation(place, pool.take(nbytes), pool.returned)
    if watchers:
        _announce(allocation)
    return allocation


def allocate_pinned(device: Place, nbytes: int) -> Allocation:
    """Allocate host memory, page-locked if `device` can do that."""
    pool = device.pinned_pool
    if pool is None:
        return allocate(host(), nbytes)
    if not nbytes:
        return Allocation(host(), Block(_NO_MEMORY, 0, None, pinned_for=device.engine))
    allocation = Allocation(host(), pool.take(nbytes), pool.returned)
    _announce(allocation)
    return allocation


def wrap_foreign(place: Place, buffer: object, nbytes: int, owner: object) -> Allocation:
    """Wrap memory that `owner` keeps alive. Only `interop.admission` may call this."""
    if not nbytes:
        return Allocation(place, Block(_NO_MEMORY, 0, owner, foreign=True))
    assert place.adoption is not None
    handle = place.engine.offer(place.adoption.adopt, buffer, nbytes)
    kept = hidden_from_collector(owner, buffer, handle)
    return Allocation(place, Block(handle, nbytes, kept, foreign=True))


def _announce(allocation: Allocation) -> None:
    for watcher in tuple(watchers):
        watcher(allocation)
