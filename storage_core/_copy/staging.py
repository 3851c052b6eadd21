"""Scratch memory for copies, and the bound on how much of it a device's transfers hold.

A staging buffer may be given back with its copy still running, which is how the next chunk
overlaps with that copy. A thread holds one at a time, so threads cannot deadlock over them.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import filterfalse

from storage_core._base import fork
from storage_core._base.locks import lock
from storage_core._base.sizes import MIB
from storage_core._device.context import DeviceContext
from storage_core._device.streams import StreamEvent
from storage_core._memory.allocation import Allocation
from storage_core._memory.guards import GuardSet, claim_to, holding, new_turn
from storage_core._memory.view import BYTE, StridedView, flat_view
from storage_core._placement.allocating import allocate_scratch
from storage_core._placement.devices import STAGING_BYTES, host_context
from storage_core._placement.room import make_room_quickly
from storage_core._placement.tiers import tiers
from storage_core.errors import OutOfMemoryError

CHUNK_BYTES = 8 * MIB
"""The largest staging buffer with no limit on the host. A longer transfer is cut into chunks."""
MOST_CHUNKS = STAGING_BYTES // CHUNK_BYTES

_CHUNKS_OF_A_COPY = 4
_SMALLEST_BYTES = 4096
_SMALLEST_CHUNK = 8192  # This holds the largest block of an encoding, and two decoded copies.


class _Use:
    """One use of a staging buffer: first by a thread, which holds its turn, and then by copies."""

    def __init__(self, context: DeviceContext, size: int) -> None:
        self.size = size
        self.turn = new_turn(context)
        self.events: list[StreamEvent] | None = None

    def is_known_done(self) -> bool:
        return self.events is not None and all(event.is_known_done() for event in self.events)


class _Budget:
    """The uses of one device's staging memory that may not have finished, oldest first."""

    def __init__(self) -> None:
        self.uses: deque[_Use] = deque()
        self.nbytes = 0

    def add(self, use: _Use) -> list[_Use]:
        """Add a use, and return the older ones that must finish to make room for it."""
        older, most = [], MOST_CHUNKS * chunk_bytes()
        self.uses.append(use)
        self.nbytes += use.size
        while len(self.uses) > 1 and (self.nbytes > most or self.uses[0].is_known_done()):
            self.nbytes -= self.uses[0].size
            older.append(self.uses.popleft())
        return older


_budgets: dict[DeviceContext, _Budget] = {}


@fork.after_fork
def _forget_the_parents_transfers() -> None:
    _budgets.clear()


def chunk_bytes() -> int:
    """Return the size of the largest staging buffer, which shrinks to fit a small host limit."""
    share = tiers[host_context()].limit // (2 * MOST_CHUNKS)
    return min(CHUNK_BYTES, max(buffer_size(share // 2 + 1), _SMALLEST_CHUNK))


def chunk_bytes_among(threads: int) -> int:
    """Return the size at which each of so many threads can have a staging buffer at once."""
    whole = chunk_bytes()
    return min(whole, max(whole * MOST_CHUNKS // threads, _SMALLEST_CHUNK))


def buffers_with_room(nbytes: int) -> int:
    """Return how many buffers of this size leave half of what is free under the host's limit."""
    tier = tiers[host_context()]
    return max((tier.limit - tier.in_use()) // (2 * buffer_size(nbytes)), 1)


def require_room(nbytes: int) -> None:
    """Make room under the host's limit for `nbytes` and for the buffers of one copy beside them."""
    tier = tiers[host_context()]
    needed = nbytes + _CHUNKS_OF_A_COPY * chunk_bytes()
    if tier.in_use() + needed > tier.limit:
        allocate_scratch(tier.context, needed).release()


def buffer_size(nbytes: int) -> int:
    """Round up to a power of two, so that a staging buffer is usually found in the cache."""
    return max(1 << (nbytes - 1).bit_length(), _SMALLEST_BYTES)


@contextmanager
def host_buffer(context: DeviceContext, nbytes: int) -> Iterator[StridedView]:
    """Give up to `chunk_bytes()` of idle host memory, pinned if the device can pin."""
    context.require_usable()
    nbytes = min(nbytes, CHUNK_BYTES)
    use = _Use(context, buffer_size(nbytes))
    guards = GuardSet((), (use.turn,))
    try:
        guards.acquire(None)
        with lock:
            older = _budgets.setdefault(context, _Budget()).add(use)
        for other in older:
            for event in holding(claim_to(other.turn), getattr, other, "events") or ():
                event.synchronize()
        with pinned_scratch(context, nbytes) as view:
            try:
                yield view
            finally:
                use.events = view.allocation.block.events()
            for event in filterfalse(StreamEvent.is_known_done, use.events):
                event.recorded()
        guards.release()
    except BaseException:
        guards.release()
        raise


def scratch(context: DeviceContext, nbytes: int) -> Scratch:
    """Give bytes on a device to a `with` block."""
    return Scratch(allocate_scratch(context, nbytes), nbytes)


def spare_scratch(context: DeviceContext, nbytes: int) -> Scratch | None:
    """Like `scratch`, for a caller that has a slower way: None if the device has no room."""
    tier = tiers[context]
    try:
        has_room = make_room_quickly(tier, tier.pool.size_for(nbytes))
        return scratch(context, nbytes) if has_room else None
    except OutOfMemoryError:
        return None


def pinned_scratch(context: DeviceContext, nbytes: int) -> Scratch:
    """Like `host_buffer`, but outside its bound: for a caller whose copy may need one itself."""
    return Scratch(allocate_scratch(host_context(), buffer_size(nbytes), context), nbytes)


class Scratch:
    """Returns an allocation after a `with` block, even if an exception still refers to it."""

    def __init__(self, allocation: Allocation, nbytes: int) -> None:
        self._view = flat_view(allocation, 0, nbytes, BYTE, False)

    def __enter__(self) -> StridedView:
        return self._view

    def __exit__(self, *exception: object) -> None:
        self._view.allocation.release()
