"""Whole operations: each checks its arguments, takes its guards, and leaks nothing if it fails."""

from __future__ import annotations

import time
from collections.abc import Callable

from storage_core.dtypes import DType, check_conversion
from storage_core.errors import DTypeMismatchError, ShapeMismatchError
from storage_core.memory.allocation import Allocation, Span, allocate, allocate_pinned
from storage_core.memory.guards import Claim
from storage_core.memory.place import Place
from storage_core.memory.region import Region
from storage_core.transfer import routes
from storage_core.transfer.conversion import convert
from storage_core.transfer.filling import repeat
from storage_core.transfer.packing import pack
from storage_core.transfer.routes import Mode

watchers: list[Callable[[Place, Place, int, float], None]] = []
"""Called after each copy with its source, its target, its bytes and its `perf_counter` start."""


def assign(target: Span, dtype: DType, source: Region, mode: Mode = Mode.BLOCKING) -> None:
    """Copy `source`, in logical order, over elements of the same number and dtype."""
    if source.dtype != dtype:
        raise DTypeMismatchError(
            f"The target holds {dtype} and the source {source.dtype}. "
            f'Convert the source first, with to(dtype="{dtype}").',
            expected=dtype,
            got=source.dtype,
        )
    if source.nbytes != target.nbytes:
        raise ShapeMismatchError(
            f"The target has {target.nbytes // dtype.itemsize} elements and the source "
            f"{source.size}. Slice one of them to match."
        )
    if not target.allocation.place.is_meta:
        source.require_values()
    extent = source.extent()
    Claim(target, extent).run(_move, target, dtype, source, extent, mode)


def duplicate(
    source: Region,
    place: Place,
    dtype: DType,
    mode: Mode = Mode.BLOCKING,
    *,
    pinned_for: Place | None = None,
) -> Allocation:
    """Return a new allocation that holds `source` in logical order."""
    if dtype is not source.dtype:
        check_conversion(source.dtype, dtype)
    if source.allocation.place.is_meta and not place.is_meta:
        source.require_values()
    nbytes, extent = source.size * dtype.itemsize, source.extent()
    result = allocate(place, nbytes) if pinned_for is None else allocate_pinned(pinned_for, nbytes)
    try:
        Claim(None, extent).run(_move, Span(result, 0, nbytes), dtype, source, extent, mode)
    except BaseException:
        result.release()
        raise
    return result


def clone(source: Span) -> Allocation | None:
    """Do `duplicate`'s work with less overhead for bytes that need no route, or return None."""
    place, nbytes = source.allocation.place, source.nbytes
    if watchers or place.is_meta or not nbytes:
        return None
    result = allocate(place, nbytes)
    try:
        Claim(None, source).run(routes.copy_disjoint, Span(result, 0, nbytes), source)
    except BaseException:
        result.release()
        raise
    return result


def fill(target: Span, pattern: bytes) -> None:
    Claim(target, None).run(_repeat, target, pattern)


def announce(source: Place, target: Place, nbytes: int, began: float) -> None:
    for watcher in tuple(watchers):
        watcher(source, target, nbytes, began)


def _repeat(target: Span, pattern: bytes) -> None:
    if target.nbytes and not target.allocation.place.is_meta:
        repeat(target, pattern)


def _move(target: Span, dtype: DType, source: Region, extent: Span, mode: Mode) -> None:
    if not target.nbytes:
        return
    to, origin = target.allocation.place, source.allocation.place
    began = time.perf_counter() if watchers else 0.0
    if to.is_meta:
        to.uploaded += target.nbytes if origin.is_host else 0
    elif not source.is_contiguous:
        pack(target, dtype, source, mode)
    elif dtype is source.dtype:
        routes.copy(target, extent, mode)
    else:
        convert(target, dtype, extent, source.dtype, mode)
    if began:
        announce(origin, to, target.nbytes, began)
