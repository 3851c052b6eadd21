"""`spill` and `prefetch`: sends chosen storages to the host, and starts their way back."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack

from storage_core._api.array import BaseArray
from storage_core._base import layout
from storage_core._copy.filling import repeat
from storage_core._copy.spilling import move_out, obstacle_to, residency_of, whole_of
from storage_core._memory.allocation import Allocation
from storage_core._memory.view import StridedView
from storage_core._placement.access import Access
from storage_core.errors import BorrowError, InvalidArgumentError


def spill(x: object, *, discard: bool = False) -> None:
    """Move whole allocations to host memory, and return their blocks to the pool.

    Every view stays valid and keeps its device. Any later use brings the allocation back if it has
    to. On cpu and meta nothing moves.

    Args:
        x: A Storage, a Tensor, or a list, tuple or dict of them.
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
        if any(holder.is_held and holder.is_users for holder in allocation.guards):
            raise _refusal(allocation, "it is inside a guard or a native block. Leave that first")
        _require_movable(allocation)
    if discard:
        for view in chosen:
            _require_whole(view)
    access = Access((), tuple(map(whole_of, allocations)))
    try:
        access.begin(None, bring_back=False)
        _spill_guarded(allocations, bool(discard))
        access.end()
    except BaseException:
        access.end()
        raise


def prefetch(x: object) -> None:
    """Start to bring spilled allocations back on the current stream, and do not wait.

    Args:
        x: A Storage, a Tensor, or a list, tuple or dict of them.
    """
    allocations = dict.fromkeys(view.allocation for view in _views_in(x, "prefetch"))
    for allocation in allocations:
        if allocation.residency is not None:
            # A guard on no bytes waits for nobody, and keeps a limit from spilling it meanwhile.
            access = Access((whole_of(allocation).part(0, 0),), ())
            try:
                access.begin(None, bring_back=False)
                allocation.residency.prefetch(allocation)
            finally:
                access.end()
    for context in {allocation.context for allocation in allocations}:
        stream = context.current_stream()
        if stream is not None and stream.open_event is not None:
            stream.record()  # This starts all the uploads.


def _spill_guarded(allocations: list[Allocation], discard: bool) -> None:
    on_devices = [one for one in allocations if one.context.allocations is not None]
    with ExitStack() as locks:
        # An export takes no guard, so one may have been made while this waited for its own.
        for allocation in on_devices:
            locks.enter_context(residency_of(allocation).lock)
            _require_movable(allocation)
        move_out(on_devices, discard)
    for allocation in allocations:
        if allocation.context.is_host:
            repeat(whole_of(allocation), b"\0")


def _views_in(x: object, call: str) -> list[StridedView]:
    members = list(x.values()) if isinstance(x, Mapping) else x
    views = []
    for member in members if isinstance(members, list | tuple) else [members]:
        if not isinstance(member, BaseArray):
            raise InvalidArgumentError(
                f"{call} takes a Storage, a Tensor, or a list, tuple or dict of them, "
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
    if obstacle := obstacle_to(allocation):
        raise _refusal(allocation, obstacle)


def _require_whole(view: StridedView) -> None:
    nbytes = whole_of(view.allocation).nbytes
    if (view.low, view.high) != (0, nbytes) or layout.widest_gap(view.shape, view.strides):
        raise InvalidArgumentError(
            f"discard=True drops a whole allocation, and this view shows {view.nbytes} of its "
            f"{nbytes} bytes. Pass the Storage or Tensor that it was cut from."
        )


def _refusal(allocation: Allocation, reason: str) -> BorrowError:
    return BorrowError(f"Memory on {allocation.context.device} cannot be spilled: {reason}.")
