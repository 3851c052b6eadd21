"""Brings spilled allocations back when they are used.

The bytes are read into a new block, which one assignment then makes the allocation's. So a read
that fails changes nothing, and of two threads that race, the second only wastes its work.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from storage_core._base.locks import lock
from storage_core._memory.allocation import Allocation, Residency
from storage_core._placement.allocating import allocate_like, announce
from storage_core._placement.tiers import tiers
from storage_core.errors import OutOfMemoryError

Fill: TypeAlias = Callable[[Allocation], object]
"""Writes every byte of a new block."""


def use(allocation: Allocation, write: bool, fill: Fill | None = None) -> bool:
    """Make an allocation resident. The caller holds a guard on it, or its export token.

    If it is spilled, `fill` overwrites it in place of reading it back. Say whether that happened.
    """
    residency = allocation.residency
    if residency is None:
        return False
    with lock:
        residency.uses += 1
    has_returned = residency.away is not None and _bring_back(allocation, residency, fill)
    if write:
        residency.backing, residency.is_blank = None, False
    tier = tiers[allocation.context]
    if tier.back_up is not None:
        due = tier.queue.expect_next_use(residency)
        if 2 * residency.counted > tier.limit:
            # Its return would push out whatever took its place. So it stays until it has been
            # idle for clearly longer than the others are between their uses.
            due = tier.queue.clock + residency.interval // 32
        elif residency.counted < tier.queue.usual_bytes // 256:
            # It would free next to nothing, and cost as many calls as a large one.
            due -= residency.interval // 2
        tier.queue.push(allocation, residency, due)
    return has_returned and fill is not None


def use_soon(allocation: Allocation) -> None:
    """Make a guarded allocation resident, as one that is due now."""
    residency, tier = allocation.residency, tiers[allocation.context]
    if residency is not None:
        if residency.away is not None:
            _bring_back(allocation, residency, None)
        if tier.back_up is not None:
            residency.ticket = 0  # Among those that are due now, it leaves last.
            tier.queue.push(allocation, residency, tier.queue.clock)


def _bring_back(allocation: Allocation, residency: Residency, fill: Fill | None) -> bool:
    """Give a spilled allocation a block, unless another thread is quicker."""
    finalizer, backing, tier = allocation.finalizer, residency.backing, tiers[allocation.context]
    if backing is None:
        return False
    try:
        home = allocate_like(allocation)
    except OutOfMemoryError:
        if residency.away is None:  # The room went to that thread's block.
            return False
        raise
    assert finalizer is not None
    assert home.finalizer is not None
    try:
        if fill is None:
            backing.read_into(home, 0, 0, residency.nbytes)
        else:
            fill(home)
        with lock:
            if residency.away is None:
                return False
            allocation.block = finalizer.block = home.block
            home.finalizer.block = residency.away = None
            if fill is not None:
                residency.backing, residency.is_blank = None, False
    finally:
        home.release()
    if fill is None and backing.host_copy is not None:
        tier.spares.add(allocation)
    announce(allocation)
    return True
