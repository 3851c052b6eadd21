"""Brings spilled allocations back when they are used.

The bytes are read into a new block, which one assignment then makes the allocation's. So a read
that fails changes nothing, and of two threads that race, the second only wastes its work.
"""

from __future__ import annotations

from collections.abc import Callable

from storage_core._base.locks import lock
from storage_core._memory.allocation import Allocation
from storage_core._placement.allocating import announce, from_tier
from storage_core._placement.spilling import track
from storage_core._placement.tiers import tiers


def use(allocation: Allocation, write: bool, is_early: bool = False) -> None:
    """Make an allocation resident. The caller holds a guard on it, or its export token.

    `is_early` says that this is not the use itself, which will come soon.
    """
    residency = allocation.residency
    if residency is None:
        return
    with lock:
        residency.uses += 1
        backing = residency.backing
    if residency.away is not None and backing is not None:
        bring_back(allocation, lambda home: backing.read_into(home, 0, 0, residency.nbytes))
    if write:
        residency.backing, residency.is_blank = None, False
    tier = tiers[allocation.context]
    if tier.back_up is not None:
        due = tier.queue.clock if is_early else tier.queue.expect_next_use(residency)
        tier.queue.push(allocation, residency, due)


def bring_back(allocation: Allocation, fill: Callable[[Allocation], object]) -> bool:
    """Give a spilled allocation the block that `fill` writes, unless another thread is quicker."""
    residency, finalizer, tier = track(allocation), allocation.finalizer, tiers[allocation.context]
    backing = residency.backing
    home = from_tier(allocation.context, tier, residency.pool, residency.nbytes)
    assert finalizer is not None
    assert home.finalizer is not None
    try:
        fill(home)
        with lock:
            if residency.away is None:
                return False
            allocation.block = finalizer.block = home.block
            home.finalizer.block = residency.away = None
    finally:
        home.release()
    if backing is not None and backing.host_copy is not None:
        tier.spares.add(allocation)
    announce(allocation)
    return True
