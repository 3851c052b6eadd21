"""Makes allocations."""

from __future__ import annotations

from collections.abc import Callable
from weakref import ref

from storage_core._device.context import DeviceContext
from storage_core._memory.allocation import Allocation, from_pool, without_memory
from storage_core._placement.devices import host_context

watchers: list[Callable[[Allocation], None]] = []
"""Called with each new allocation from a pool."""


def allocate(context: DeviceContext, nbytes: int) -> Allocation:
    """Allocate memory for a user, which a limit may spill while no guard is on it."""
    allocation = allocate_scratch(context, nbytes)
    live = context.allocations
    if live is not None:
        if context.spiller is not None and context.pool.spill is not None:
            context.spiller.track_new(allocation)
        live[ref(allocation, live.pop)] = None
    if watchers and nbytes:
        announce(allocation)
    return allocation


def allocate_scratch(context: DeviceContext, nbytes: int) -> Allocation:
    """Allocate memory that is never spilled, so that it can be used without a guard."""
    if not nbytes:
        return without_memory(context)
    if context.events_with_memory:
        context.release_finished(False)
    return from_pool(context, context.pool, nbytes)


def allocate_pinned(context: DeviceContext, nbytes: int) -> Allocation:
    """Allocate host memory, page-locked if the device of `context` can do that."""
    if context.pinned_pool is not None and nbytes:
        allocation = from_pool(host_context(), context.pinned_pool, nbytes)
        announce(allocation)
        return allocation
    allocation = allocate(host_context(), nbytes)
    if context.pinned_pool is not None:
        allocation.block.pin_for(context)
    return allocation


def announce(allocation: Allocation) -> None:
    for watcher in tuple(watchers):
        watcher(allocation)
