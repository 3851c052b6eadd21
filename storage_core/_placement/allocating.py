"""Makes allocations, from the pools of a device and under its limit."""

from __future__ import annotations

from collections.abc import Callable
from weakref import ref

from storage_core._device.context import DeviceContext
from storage_core._memory.allocation import Allocation, Backing, from_pool, without_memory
from storage_core._memory.pool import UNLIMITED, Pool
from storage_core._placement import spilling
from storage_core._placement.room import take_block
from storage_core._placement.tiers import Share, Tier, tiers

watchers: list[Callable[[Allocation], None]] = []
"""Called with each allocation that has been given a block."""

# Under these names they have C types.
_tiers, _watchers, _UNLIMITED = tiers, watchers, UNLIMITED


def allocate(
    context: DeviceContext, nbytes: int, pinned_for: DeviceContext | None = None
) -> Allocation:
    """Allocate memory for a user, which a limit may spill while no guard is on it."""
    tier = _tiers[context]
    allocation = _allocate(context, tier, nbytes, pinned_for)
    if tier.back_up is not None and nbytes:
        spilling.track(allocation).is_blank = True
        spilling.make_spillable(allocation)
    elif not context.is_host:
        tier.live[ref(allocation, tier.forget)] = None
    return allocation


def allocate_scratch(
    context: DeviceContext, nbytes: int, pinned_for: DeviceContext | None = None
) -> Allocation:
    """Allocate memory that is never spilled, so that it can be used without a guard.

    With `pinned_for` it is on the host, and page-locked if that device can do so.
    """
    return _allocate(context, _tiers[context], nbytes, pinned_for)


def _allocate(
    context: DeviceContext, tier: Tier, nbytes: int, pinned_for: DeviceContext | None
) -> Allocation:
    pinned_pool = None if pinned_for is None else _tiers[pinned_for].pinned_pool
    if not nbytes:
        allocation = without_memory(context)
        if pinned_for is not None and pinned_pool is not None:
            allocation.block.pin_for(pinned_for)
        return allocation
    allocation = from_tier(context, tier, tier.pool if pinned_pool is None else pinned_pool, nbytes)
    if _watchers:
        announce(allocation)
    return allocation


def allocate_spilled(context: DeviceContext, nbytes: int, backing: Backing) -> Allocation:
    """Make an allocation whose bytes stay in `backing` until they are used."""
    tier = _tiers[context]
    allocation = from_pool(context, tier.pool, None)
    residency = spilling.track(allocation)
    residency.nbytes, residency.counted = nbytes, tier.pool.size_class(nbytes)
    residency.backing, residency.away = backing, Share(tier.spilled, residency.counted)
    spilling.make_spillable(allocation)
    return allocation


def allocate_like(spilled: Allocation) -> Allocation:
    """Allocate scratch memory whose block could become that of a spilled allocation."""
    context, residency = spilled.context, spilling.track(spilled)
    context.require_usable()
    return from_tier(context, _tiers[context], residency.pool, residency.nbytes)


def from_tier(context: DeviceContext, tier: Tier, pool: Pool, nbytes: int) -> Allocation:
    if context.events_with_memory:
        context.release_finished(False)
    size, block = pool.size_for(nbytes), None
    if tier.limit == _UNLIMITED or tier.reserved() <= tier.limit:
        block = pool.reuse(nbytes, size, tier.limit == _UNLIMITED)
    if block is None:
        block = take_block(tier, pool, nbytes, size)
    return from_pool(context, pool, block)


def announce(allocation: Allocation) -> None:
    for watcher in tuple(watchers):
        watcher(allocation)
