"""`spill` and `prefetch`: sends chosen storages to the host, and starts their way back."""

from __future__ import annotations

import time

from storage_core._api.array import BaseArray
from storage_core._base.locks import may_wait
from storage_core._base.trees import leaves
from storage_core._copy.backings import Zeros, back_up
from storage_core._copy.filling import repeat
from storage_core._memory.allocation import Allocation
from storage_core._memory.guards import holders_of, holding
from storage_core._memory.view import StridedView, covers_allocation, whole_of
from storage_core._placement import spilling
from storage_core._placement.access import Access, guarded
from storage_core._placement.returning import use
from storage_core.errors import BorrowError, InvalidArgumentError


def spill(x: object, *, discard: bool = False) -> None:
    """Move whole allocations to host memory, and return their blocks to the pool.

    Every view stays valid and keeps its device. Any later use brings the allocation back if it has
    to. On cpu and meta nothing moves.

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
    access = Access((), tuple(map(whole_of, allocations)))
    guarded(access, _discard if discard else _move_out, allocations, access, bring_back=False)


def prefetch(x: object) -> None:
    """Start to bring spilled allocations back on the current stream, and do not wait.

    Args:
        x: A Storage, a Tensor, or nested lists, tuples and dicts of them.
    """
    allocations = dict.fromkeys(view.allocation for view in _views_in(x, "prefetch"))
    for allocation in allocations:
        holding(spilling.guard_on_no_bytes(allocation), use, allocation, False, True)
    for context in {allocation.context for allocation in allocations}:
        stream = context.current_stream()
        if stream is not None and stream.open_event is not None:
            stream.record()  # This starts all the uploads.


def _move_out(allocations: list[Allocation], access: Access) -> None:
    while allocations := spilling.move_out(allocations, access, back_up):
        for allocation in allocations:
            _require_movable(allocation)  # An export takes no guard, so one may be new.
            others = [guards for guards in holders_of(allocation) if guards is not access]
            if others and (not may_wait() or any(guards.is_this_threads() for guards in others)):
                raise _refusal(allocation, "a call that is still running is using it")
        time.sleep(0.001)  # Another thread is moving it too.


def _discard(allocations: list[Allocation], access: Access) -> None:
    for allocation in allocations:
        context = allocation.context
        if context.is_meta:
            continue
        uses = spilling.track(allocation).uses
        if context.is_host or not spilling.give_up_block(allocation, Zeros(), access, uses):
            use(allocation, True)
            repeat(whole_of(allocation), b"\0")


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
    context = view.allocation.context
    return bool(whole_of(view.allocation).nbytes) and (
        discard or not (context.is_host or context.is_meta)
    )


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
