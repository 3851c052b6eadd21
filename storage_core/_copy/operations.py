"""`copy`, through which all elements move, and `duplicate` and `fill`."""

from __future__ import annotations

import time
from collections.abc import Callable

from storage_core._base.dtypes import DType, check_conversion
from storage_core._copy import routes
from storage_core._copy.conversion import convert
from storage_core._copy.filling import repeat
from storage_core._copy.strided import copy_strided
from storage_core._device.context import DeviceContext
from storage_core._memory.view import StridedView, packed_view
from storage_core._placement.access import Access, submit
from storage_core._placement.allocating import allocate, allocate_pinned

watchers: list[Callable[[DeviceContext, DeviceContext, int, float], None]] = []
"""Called after each copy with its source, its target, its bytes and its `perf_counter` start."""


def copy(target: StridedView, source: StridedView, flags: int = 0) -> None:
    """Copy elements in logical order, between any devices, dtypes and strides.

    The two have as many elements, and the same shape unless one is contiguous. If they overlap,
    all of the source is read first. `flags` are those of `routes`.
    """
    target_context, source_context = target.allocation.context, source.allocation.context
    if source_context.is_meta and not target_context.is_meta:
        source.require_values()
    began = time.perf_counter() if watchers else 0.0
    access = Access(() if flags and flags & routes.SOURCE_GUARDED else (source,), (target,))
    try:
        if source.allocation.residency is None or target_context is source_context:
            access.begin()
        else:
            source = _begin_leaving_source(access, target, source)
            source_context = source.allocation.context
        if target_context.is_meta or not target.nbytes:
            if source_context.is_host and target_context.is_meta:
                target_context.count_transfer(target.nbytes, 0)
        elif not (target.is_contiguous and source.is_contiguous):
            copy_strided(target, source, flags)
        elif target.dtype is not source.dtype:
            if target.distance_from(source) is None:
                convert(target, source, flags)
            else:
                copy_strided(target, source, flags)  # It copies the source aside first.
        elif target_context is source_context and target.distance_from(source) is None:
            arguments = target.start, source.allocation.block.handle, source.start, target.nbytes
            submit(
                target_context, target, source, target.allocation.block.handle.copy_from, arguments
            )
        else:
            routes.copy_bytes(target, source, flags)
        if flags and flags & routes.FROM_STAGING:
            access.release()  # The buffer's holder records one event after all of its copies.
        else:
            access.end()
    except BaseException:
        access.end()
        raise
    if began and target.nbytes:
        announce(source_context, target_context, target.nbytes, began)


def _begin_leaving_source(access: Access, target: StridedView, source: StridedView) -> StridedView:
    """Begin a copy to another device, for which a spilled source is read where it is."""
    access.begin(None, bring_back=False)
    if not target.nbytes or target.allocation.context.is_meta:
        return source
    if target.allocation.residency is not None:
        target.allocation.residency.use(target.allocation, True)
    readable: StridedView = source.allocation.residency.for_reading(source)
    return readable


def announce(
    source_context: DeviceContext, target_context: DeviceContext, nbytes: int, began: float
) -> None:
    for watcher in tuple(watchers):
        watcher(source_context, target_context, nbytes, began)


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
    if pinned_for is None:
        allocation = allocate(context, count * dtype.itemsize)
    else:
        allocation = allocate_pinned(pinned_for, count * dtype.itemsize)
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
