"""`spill` and `prefetch`: sends chosen storages to the tier below, and starts their way back."""

from __future__ import annotations

import time
from functools import partial

from storage_core._api.array import BaseArray
from storage_core._base.locks import may_wait
from storage_core._base.trees import leaves
from storage_core._copy.backings import Zeros, back_up
from storage_core._copy.operations import fill
from storage_core._memory.allocation import Allocation
from storage_core._memory.guards import GuardSet, holders_of
from storage_core._memory.view import StridedView, covers_allocation, whole_of
from storage_core._placement import prefetching, spilling
from storage_core._placement.access import Access, guarded
from storage_core._placement.tiers import tiers
from storage_core.errors import BorrowError, InvalidArgumentError


def spill(x: object, *, discard: bool = False) -> None:
    """Move whole allocations to the tier below, and return their blocks to the pool.

    Every view stays valid and keeps its device. Any later use brings the allocation back if it has
    to. An unwritten lazy tensor is just dropped. Nothing else moves on cpu and meta, unless their
    limit was set with `spill=True`.

    Args:
        x: A Storage, a Tensor, or nested lists, tuples and dicts of them.
        discard: Drop the bytes instead, so that they come back as zeros. Each member must then
            cover its whole allocation.

    Raises:
        BorrowError: If others may hold an address: the memory is imported, adopted or exported, or
            inside a guard or a `native` block. Nothing has moved then.
    """
    views = _views_in(x, "spill")
    if discard:
        for view in views:
            view.require_writable()
    chosen = [view for view in views if _is_affected(view, discard)]
    allocations = list(dict.fromkeys(view.allocation for view in chosen))
    for allocation in allocations:
        allocation.context.require_usable()
        if any(holder.is_users for holder in holders_of(allocation)):
            raise _refusal(allocation, "it is inside a guard or a native block. Leave that first")
        _require_movable(allocation)
    if discard:
        for view in chosen:
            _require_whole(view)
    step = _discard if discard else _move_out
    while True:
        access = Access((), tuple(map(whole_of, allocations)))
        if not (allocations := guarded(access, step, allocations, access, bring_back=False)):
            return
        time.sleep(0.001)  # With no guard, for which a finalizer on that thread may wait.


def prefetch(x: object) -> None:
    """Start to bring spilled allocations back on the current stream, and do not wait.

    Those on disk or in a checkpoint are read by another thread.

    Args:
        x: A Storage, a Tensor, or nested lists, tuples and dicts of them.
    """
    allocations = dict.fromkeys(view.allocation for view in _views_in(x, "prefetch"))
    prefetching.prefetch(allocations)
    for context in {allocation.context for allocation in allocations}:
        stream = context.current_stream()
        if stream is not None and stream.open_event is not None:
            stream.record()  # This starts all the uploads.


def _move_out(allocations: list[Allocation], access: Access) -> list[Allocation]:
    """Return those that another thread is moving too."""
    for allocation in allocations:
        spilling.track(allocation).is_wanted = False
    allocations = [one for one in allocations if _is_affected(whole_of(one), False)]
    spilling.move_out(allocations, access, partial(back_up, by_hand=True))
    left = [one for one in allocations if one.block.size or _others(one, access)]
    for allocation in left:
        _require_movable(allocation)  # An export takes no guard, so one may be new.
        if any(g.is_this_threads() or not may_wait() for g in _others(allocation, access)):
            raise _refusal(allocation, "a call that is still running is using it")
    return left


def _others(allocation: Allocation, access: Access) -> list[GuardSet]:
    return [guards for guards in holders_of(allocation) if guards is not access]


def _discard(allocations: list[Allocation], access: Access) -> list[Allocation]:
    for allocation in allocations:
        may_leave = _has_tier_below(allocation) or spilling.is_spilled(allocation)
        uses = spilling.track(allocation).uses if may_leave else 0
        if not (may_leave and spilling.give_up_block(allocation, Zeros(), access, uses)):
            fill(whole_of(allocation), b"\0")
    return []


def _views_in(x: object, call: str) -> list[StridedView]:
    views = []
    for member in leaves(x):
        if not isinstance(member, BaseArray):
            raise InvalidArgumentError(
                f"{call} takes a Storage, a Tensor, or lists, tuples and dicts of them, "
                f"not a {type(member).__name__}."
            )
        views.append(member._view)
    return views


def _is_affected(view: StridedView, discard: bool) -> bool:
    allocation = view.allocation
    return bool(whole_of(allocation).nbytes) and (
        discard or spilling.is_clean(allocation) or _has_tier_below(allocation)
    )


def _has_tier_below(allocation: Allocation) -> bool:
    context = allocation.context
    return not (context.is_host or context.is_meta) or tiers[context].back_up is not None


def _require_movable(allocation: Allocation) -> None:
    if obstacle := spilling.obstacle_to(allocation):
        raise _refusal(allocation, obstacle)


def _require_whole(view: StridedView) -> None:
    nbytes = whole_of(view.allocation).nbytes
    if not covers_allocation(view):
        raise InvalidArgumentError(
            f"discard=True drops a whole allocation, and this view shows {view.nbytes} of its "
            f"{nbytes} bytes. Pass the Storage or Tensor that it was cut from."
        )


def _refusal(allocation: Allocation, reason: str) -> BorrowError:
    return BorrowError(f"Memory on {allocation.context.device} cannot be spilled: {reason}.")
