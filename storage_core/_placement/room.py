"""Gets a block when the cache has none at hand, and makes room for it if need be."""

from __future__ import annotations

import threading
import time
import traceback

from storage_core._base.locks import may_wait
from storage_core._base.sizes import format_bytes
from storage_core._memory import heap
from storage_core._memory.block import Block
from storage_core._memory.garbage import collect_garbage
from storage_core._memory.guards import holders_of
from storage_core._memory.pool import UNLIMITED, Pool
from storage_core._placement import spilling
from storage_core._placement.tiers import Tier, tiers
from storage_core.errors import OutOfMemoryError

# How long an allocation waits for other threads to finish with memory that it could then spill,
# and how long it goes on making room that they then take.
_BUSY_SECONDS, _CONTEST_SECONDS = 2.0, 10.0
_CACHE_SHARE = 12  # A cache of up to a twelfth of the limit is worth more than a clean allocation.


def take_block(tier: Tier, pool: Pool, nbytes: int, size: int) -> Block:
    began = 0.0
    while True:
        tier.trim()
        shortage = _Shortage(tier, pool, size, began or time.monotonic())
        if shortage.nbytes <= 0:
            block = pool.reuse(nbytes, size, tier.limit == UNLIMITED)
            if block is None and pool.wait_to_reuse(size):
                continue
            if block is None and tier.limit != UNLIMITED and _uses_malloc(tier):
                heap.expect(size)
            try:
                block = block or pool.create(nbytes, size, shortage.fits)
            except OutOfMemoryError as error:
                shortage.refusal = error
                # Spilling helps only where memory ran out, and not the right to pin it.
                shortage.nbytes = size if pool is tier.pool else 0
            if block is not None:
                return block
        try:
            if size > tier.limit or not shortage.make_room():
                raise shortage.error() from shortage.refusal and shortage.refusal.__cause__
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # They hold other allocations.
            shortage.refusal = None  # Its traceback holds this frame, and so the caller's.
            raise
        began = shortage.began if shortage.has_waited else 0.0


def make_room_quickly(tier: Tier, size: int) -> bool:
    """Make room under the limit without waiting for threads or the collector, and say if it did."""
    while size <= tier.limit:
        shortage = _Shortage(tier, tier.pool, size, 0.0)
        if shortage.nbytes <= 0:
            return True
        if not (shortage.drop_spare_copies() or shortage.spill_idle_allocations()):
            break
    return False


def _uses_malloc(tier: Tier) -> bool:
    return tier.context.is_host or tier.context.write_mapping is not None


class _Shortage:
    """One failed try to get a block. Each way to make room says whether another is worth it.

    Attributes:
        nbytes: How much of what is live has to go.
        refusal: The backend's, or None if it was the limit that stood in the way.
    """

    def __init__(self, tier: Tier, pool: Pool, size: int, began: float) -> None:
        self.tier, self.pool, self.size, self.began = tier, pool, size, began
        self.pools = [pool] if tier.limit == UNLIMITED else tier.pools
        self.was_in_use, self.had_changes = self.in_use(), self.changes()
        self.nbytes = self.was_in_use + size - tier.limit
        self.refusal: OutOfMemoryError | None = None
        self.has_waited = False

    def in_use(self) -> int:
        return self.pool.in_use() if self.tier.limit == UNLIMITED else self.tier.in_use()

    def changes(self) -> int:
        total = 0
        for pool in self.pools:
            total += pool.changes()
        return total

    def excess(self) -> int:
        """Return how far the new block would take the live and cached ones past the limit."""
        total = self.size - self.tier.limit
        for pool in self.pools:
            total += pool.allocated + pool.cached
        return total

    def fits(self) -> bool:
        return self.excess() <= 0

    def make_room(self) -> bool:
        """Try the ways from the cheapest to the dearest."""
        return (
            self.drop_a_clean_allocation()
            or self.free_cached_blocks()
            or self.drop_spare_copies()
            or self.spill_idle_allocations()
            or self.wait_for_other_threads()
            or self.collect_garbage()
        )

    def drop_a_clean_allocation(self) -> bool:
        """Spare a small cache, so that weights of a few sizes take turns in the same blocks."""
        cached = sum([pool.cached for pool in self.pools])
        is_small = self.nbytes <= 0 and cached + self.size <= self.tier.limit // _CACHE_SHARE
        return is_small and not self.refusal and spilling.evict(self.tier, 1, only_clean=True)

    def free_cached_blocks(self) -> bool:
        if self.nbytes > 0 or self.refusal:  # In the second case, the caches were emptied already.
            return False
        for pool in self.pools:
            if pool.cached:
                pool.reclaim(min(self.excess(), UNLIMITED))
        return True

    def drop_spare_copies(self) -> bool:
        devices = list(tiers.values()) if self.tier.context.is_host else []
        return any(spilling.drop_spares(tier, max(self.nbytes, 1)) for tier in devices)

    def spill_idle_allocations(self) -> bool:
        return spilling.evict(self.tier, self.nbytes)

    def wait_for_other_threads(self) -> bool:
        tier, waited = self.tier, time.monotonic() - self.began
        if tier.back_up is None or self.nbytes <= 0:
            return False
        self.has_waited, in_use = True, self.in_use()
        if self.changes() != self.had_changes:
            return waited < _CONTEST_SECONDS
        for allocation in tier.allocations():
            is_ours = any(guards.is_this_threads() for guards in holders_of(allocation))
            if is_ours or spilling.obstacle_to(allocation):
                in_use -= allocation.block.counted()
            else:  # An interrupt or a fork may have lost its place in the queue.
                spilling.make_spillable(allocation)
        if spilling.evict(tier, self.nbytes):
            return True
        # The rest is in use, is scratch memory, or is being allocated just now.
        if in_use <= 0 or threading.active_count() == 1 or not may_wait():
            return False
        time.sleep(0.001)
        return waited < _BUSY_SECONDS

    def collect_garbage(self) -> bool:
        if self.in_use() >= self.was_in_use:
            collect_garbage()
        # Another thread may already have taken what that freed.
        return self.in_use() < self.was_in_use or self.wait_for_other_threads()

    def error(self) -> OutOfMemoryError:
        if self.refusal is not None:
            reason = "the memory is full. Drop some storages or ask for less."
        elif self.tier.limit == UNLIMITED:
            reason = "no address space is that large."
        else:
            reason = (
                f"the limit is {format_bytes(self.tier.limit)}. "
                "Drop some storages or raise the limit with set_limit()."
            )
        return OutOfMemoryError(
            f"{self.pool.name} cannot allocate {format_bytes(self.size)}: "
            f"{format_bytes(self.in_use())} is in use and {reason}"
        )
