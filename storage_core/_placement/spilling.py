"""Moves allocations out of their blocks, and says where their bytes are.

A move keeps nobody waiting. Its guard covers no bytes, and only keeps the block in place while it
is copied. One assignment then gives the block up, unless the allocation was used meanwhile. So no
failure, interrupt, finalizer or fork can find a move half done.
"""

from __future__ import annotations

from contextlib import suppress
from weakref import ref

from storage_core._base.locks import lock
from storage_core._memory.allocation import Allocation, Backing, Residency, empty_block
from storage_core._memory.guards import GuardSet, holders_of, holding
from storage_core._memory.view import BYTE, flat_view
from storage_core._placement.tiers import BackUp, Share, Tier, tiers
from storage_core.errors import OutOfMemoryError


def is_spilled(allocation: Allocation) -> bool:
    return allocation.residency is not None and allocation.residency.away is not None


def is_clean(allocation: Allocation) -> bool:
    """Say whether a backing has its bytes, so that it is spilled or could be without a copy."""
    return allocation.residency is not None and allocation.residency.backing is not None


def backing_if_spilled(allocation: Allocation) -> Backing | None:
    """Return where to read an allocation that has no block. The caller holds a guard."""
    residency = allocation.residency
    if residency is None:
        return None
    backing = residency.backing
    if residency.away is None:
        return None
    allocation.context.require_usable()
    return backing


def track(allocation: Allocation) -> Residency:
    """Start to follow the uses of an allocation from a pool."""
    residency = allocation.residency
    if residency is None:
        block, tier = allocation.block, tiers[allocation.context]
        pool = block.pinned_for and tiers[block.pinned_for].pinned_pool
        new = Residency(pool or tier.pool, block.requested, block.counted(), tier.queue.clock)
        assert allocation.finalizer is not None
        with lock:
            residency = allocation.residency or new
            allocation.residency = allocation.finalizer.residency = residency
    return residency


def make_spillable(allocation: Allocation) -> None:
    """Offer an allocation to the limit of its device, now or whenever that starts to spill."""
    tier = tiers[allocation.context]
    tier.live[ref(allocation, tier.forget)] = None
    if tier.back_up is not None and allocation.block.size:
        residency = track(allocation)
        residency.ticket = 0
        tier.queue.push(allocation, residency, residency.due)


def obstacle_to(allocation: Allocation) -> str | None:
    """Say why others may hold the address of an allocation for longer than one call."""
    if allocation.block.external:
        return "it was imported or adopted, so its memory is not ours"
    if allocation.residency is not None and allocation.residency.is_fixed:
        return "it was exported through the CUDA array interface, which never gives it back"
    if allocation.has_exports():
        return "another library still has it. Drop that array first"
    return None


def guard_on_no_bytes(allocation: Allocation) -> GuardSet:
    return GuardSet((flat_view(allocation, 0, 0, BYTE, True),), ())


def move_out(allocations: list[Allocation], guards: GuardSet, back_up: BackUp) -> list[Allocation]:
    """Spill those that nothing but `guards` is using, and return the others."""
    uses = {one: track(one).uses for one in allocations}
    idle = [one for one in allocations if one.block.size and _is_idle(one, guards)]
    backings = {one: track(one).backing for one in idle}
    written = [one for one in idle if backings[one] is None]
    if written:
        backings.update(zip(written, back_up(written), strict=True))
    for allocation, backing in backings.items():
        give_up_block(allocation, backing, guards, uses[allocation])
    return [one for one in allocations if one.block.size]


def give_up_block(
    allocation: Allocation, backing: Backing | None, guards: GuardSet, uses: int
) -> bool:
    """Leave only `backing`, if only `guards` has the allocation and its `uses` are the same."""
    residency, finalizer, nothing = track(allocation), allocation.finalizer, empty_block()
    away = Share(tiers[allocation.context].spilled, 0 if residency.copy_of else residency.counted)
    nothing.pinned_for = allocation.block.pinned_for
    assert finalizer is not None
    with lock:
        if not _is_idle(allocation, guards) or residency.uses != uses:
            return False
        residency.backing, residency.away, residency.ticket = backing, away, 0
        block, allocation.block, finalizer.block = finalizer.block, nothing, None
        residency.spills += 1
        if block is not None:
            finalizer.give_back(block)
    return True


def evict(tier: Tier, nbytes: int, only_clean: bool = False) -> bool:
    """Spill about `nbytes` of idle allocations, and say whether any left.

    `only_clean` gives up at the first that would have to be copied.
    """
    queue = tier.queue
    popped: list[Allocation] = []
    refusals: list[OutOfMemoryError] = []
    try:
        freed = _evict_in_order(tier, nbytes, only_clean, popped, refusals)
        if refusals and not freed:
            raise refusals[-1]
        return freed > 0
    finally:
        is_refused = bool(refusals)
        refusals.clear()  # Their tracebacks hold this frame.
        for allocation in popped:
            if allocation.block.size:
                residency = track(allocation)
                # What cannot leave would otherwise be looked at first every time.
                is_stuck = is_refused or obstacle_to(allocation)
                queue.push(allocation, residency, queue.clock if is_stuck else residency.due)


def _evict_in_order(
    tier: Tier,
    nbytes: int,
    only_clean: bool,
    popped: list[Allocation],
    refusals: list[OutOfMemoryError],
) -> int:
    """Return the bytes freed. Add to `popped` what left the queue, and to `refusals` each error."""
    queue, back_up, freed = tier.queue, tier.back_up, 0
    while back_up is not None and freed < nbytes and (allocation := queue.pop()) is not None:
        popped.append(allocation)
        residency, guards = track(allocation), guard_on_no_bytes(allocation)
        if only_clean and residency.backing is None:
            break
        # Once the tier below is full, only what needs no copy can leave.
        if refusals and residency.backing is None:
            continue
        try:
            if not holding(guards, move_out, [allocation], guards, back_up):
                freed += residency.counted
                queue.clock += 1
                queue.usual_bytes = max(residency.counted, queue.usual_bytes * 7 // 8)
        except OutOfMemoryError as error:
            refusals.append(error)
    return freed


def drop_spares(tier: Tier, nbytes: int) -> int:
    """Free about `nbytes` of the host copies of resident allocations, and return how much."""
    freed = 0
    with suppress(KeyError):
        while freed < nbytes:
            residency = track(tier.spares.pop())
            backing = residency.backing
            copy = None if backing is None else backing.host_copy
            with lock:
                if copy is not None and copy.block.size and residency.away is None:
                    residency.backing = None
                    freed += residency.counted
    return freed


def _is_idle(allocation: Allocation, guards: GuardSet) -> bool:
    return holders_of(allocation) == [guards] and not obstacle_to(allocation)
