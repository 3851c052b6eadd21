"""`copy`, through which all elements move, and `duplicate` and `fill`."""

from __future__ import annotations

import time

from storage_core._base.dtypes import DType, check_conversion
from storage_core._copy import routes, transfers
from storage_core._copy.conversion import convert
from storage_core._copy.filling import repeat
from storage_core._copy.strided import copy_strided
from storage_core._copy.transfers import submit, watchers
from storage_core._device.context import DeviceContext
from storage_core._memory.view import StridedView, packed_view
from storage_core._placement.access import Access
from storage_core._placement.allocating import allocate
from storage_core._placement.returning import use
from storage_core._placement.spilling import backing_if_spilled, is_spilled


def copy(target: StridedView, source: StridedView, flags: int = 0) -> None:
    """Copy elements in logical order, between any devices, dtypes and strides.

    The two have as many elements, and the same shape unless one is contiguous. If they overlap,
    all of the source is read first. `flags` are those of `routes`.
    """
    if source.allocation.context.is_meta and not target.allocation.context.is_meta:
        source.require_values()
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
    is_within_device = target.allocation.context is source.allocation.context
    access.bring_back((source,) if is_within_device or not is_spilled(source.allocation) else ())
    copy_guarded(target, source, flags)


def copy_guarded(target: StridedView, source: StridedView, flags: int) -> None:
    """Do the work of `copy` for a caller that guards both ends. A spilled source stays away."""
    backing = backing_if_spilled(source.allocation)
    if backing is not None and backing.host_copy is not None:
        copy(target, source.moved_to(backing.host_copy), flags)
    else:
        use(source.allocation, False)
        copy_resident(target, source, flags)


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
    allocation = allocate(context, count * dtype.itemsize, pinned_for)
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
        access.begin()
        if target.nbytes and not target.allocation.context.is_meta:
            repeat(target, pattern)
        access.end()
    except BaseException:
        access.end()
        raise
