"""`copy`, through which all elements move, and `duplicate` and `fill`."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial

from storage_core._base.dtypes import DType, check_conversion, size_of
from storage_core._copy import routes, strided_fallbacks, transfers
from storage_core._copy.conversion import convert
from storage_core._copy.filling import repeat
from storage_core._copy.strided import copy_strided
from storage_core._copy.transfers import submit, watchers
from storage_core._device.context import DeviceContext
from storage_core._memory.pool import UNLIMITED
from storage_core._memory.view import StridedView, covers_allocation, packed_view
from storage_core._placement.access import Access, guarded
from storage_core._placement.allocating import allocate, allocate_like
from storage_core._placement.spilling import backing_if_spilled, is_spilled, track
from storage_core._placement.tiers import tiers


def copy(target: StridedView, source: StridedView, flags: int = 0) -> None:
    """Copy elements in logical order, between any devices, dtypes and strides.

    The two have as many elements, and the same shape unless one is contiguous. If they overlap,
    all of the source is read first. `flags` are those of `routes`.
    """
    if source.allocation.context.is_meta and not target.allocation.context.is_meta:
        source.require_values()
    if target.allocation.residency is not None and is_spilled(target.allocation):
        make_room_for(target)
    access = Access((source,), (target,))
    try:
        access.begin(None, False)
        if target.allocation.residency is None and source.allocation.residency is None:
            copy_resident(target, source, flags)
        elif target.nbytes:
            _copy_wherever_it_is(access, target, source, flags)
        if flags and flags & routes.OWN_BUFFER:
            access.release()  # The buffer's holder records one event after all of its copies.
        else:
            access.end()
    except BaseException:
        access.end()
        raise


def copy_resident(target: StridedView, source: StridedView, flags: int) -> None:
    """Do the work of `copy`, for a caller that keeps both ends in their blocks."""
    to, origin = target.allocation.context, source.allocation.context
    began = time.perf_counter() if watchers else None
    if to.is_meta or not target.nbytes:
        if origin.is_host and to.is_meta:
            transfers.count(to, target.nbytes, 0)
    elif not (target.is_contiguous and source.is_contiguous):
        copy_strided(target, source, flags)
    elif target.dtype is not source.dtype:
        if target.distance_from(source) is None:
            convert(target, source, flags)
        else:
            copy_strided(target, source, flags)  # It copies the source aside first.
    elif to is origin and target.distance_from(source) is None:
        arguments = target.start, source.allocation.block.handle, source.start, target.nbytes
        submit(to, target, source, target.allocation.block.handle.copy_from, arguments)
    else:
        routes.copy_bytes(target, source, flags)
    if began is not None:
        transfers.report(origin.device, to.device, target.nbytes, began)


def _copy_wherever_it_is(
    access: Access, target: StridedView, source: StridedView, flags: int
) -> None:
    reads: tuple[StridedView, ...] = (source,)
    if is_spilled(source.allocation) and not _returns_for_free(source, target):
        reads = ()
    _write(access, reads, target, lambda view: copy_guarded(view, source, flags))


def make_room_for(target: StridedView) -> None:
    """Do so while the source can still leave, since there may be no room for both."""
    if target.nbytes and tiers[target.allocation.context].back_up is not None:
        allocate_like(target.allocation).release()


def _returns_for_free(source: StridedView, target: StridedView) -> bool:
    """Say whether all of a spilled source is wanted on its device, which has room to keep it."""
    context, tier = source.allocation.context, tiers[source.allocation.context]
    if target.allocation.context is not context or not covers_allocation(source):
        return False
    needed = sum(
        [track(v.allocation).counted for v in (source, target) if is_spilled(v.allocation)]
    )
    return tier.in_use() + needed <= min(tier.limit, (context.info.total_bytes or UNLIMITED) // 2)


def _write(
    access: Access,
    reads: tuple[StridedView, ...],
    target: StridedView,
    write: Callable[[StridedView], object],
) -> None:
    """Bring a guarded target back and `write` it. One that is all overwritten is not read first."""
    is_whole = is_spilled(target.allocation) and covers_allocation(target)
    fill = (lambda home: write(target.moved_to(home))) if is_whole else None
    if not access.bring_back(reads, None, fill):
        write(target)


def overwrite(target: StridedView, write: Callable[[StridedView], object]) -> None:
    """Have `write` set every element of a view that is resident, and that ends up as `target`."""
    access = Access((), (target,))
    guarded(access, _write, access, (), target, write, bring_back=False)


def copy_guarded(target: StridedView, source: StridedView, flags: int) -> None:
    """Do the work of `copy` for a caller that guards both ends. A spilled source stays away."""
    backing = backing_if_spilled(source.allocation)
    if backing is None:
        copy_resident(target, source, flags)
    elif target.allocation.context.is_meta:
        transfers.count(target.allocation.context, source.nbytes, 0)
    elif backing.host_copy is not None:
        copy(target, source.moved_to(backing.host_copy), flags)
    elif target.is_contiguous and source.is_contiguous and target.dtype is source.dtype:
        backing.read_into(target.allocation, target.start, source.start, source.nbytes)
    else:
        for part, packed in strided_fallbacks.read_in_pieces(target, source, backing):
            copy_resident(part, packed, flags)


def duplicate(
    source: StridedView,
    context: DeviceContext,
    dtype: DType,
    flags: int = 0,
    pinned_for: DeviceContext | None = None,
) -> StridedView:
    """Return a contiguous copy in a new allocation. If this fails, nothing stays allocated."""
    if dtype is not source.dtype:
        check_conversion(source.dtype, dtype)
    if source.allocation.context.is_meta and not context.is_meta:
        source.require_values()  # Before an allocation could fail for another reason.
    count = source.nbytes // source.itemsize
    allocation = allocate(context, count * size_of(dtype), pinned_for)
    try:
        target = packed_view(allocation, 0, count, dtype, source.lengths, False)
        copy(target, source, flags)
    except BaseException:
        allocation.release()
        raise
    return target


def fill(target: StridedView, pattern: bytes) -> None:
    """Repeat `pattern` over a view: the bytes of one element or, if it is contiguous, one byte."""
    access = Access((), (target,))
    try:
        access.begin(None, False)
        if target.allocation.residency is None:
            repeat(target, pattern)
        else:
            _write(access, (), target, partial(repeat, pattern=pattern))
        access.end()
    except BaseException:
        access.end()
        raise
