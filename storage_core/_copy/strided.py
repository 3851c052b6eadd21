"""Copies elements that are not packed, with strides on either end or both.

A device that has the kernel does it in one call. Otherwise the copy goes piece by piece, in bounded
memory: pack the source, move or convert the packed bytes, and spread them over the target.
"""

from __future__ import annotations

from contextlib import ExitStack

from storage_core._base import layout
from storage_core._base.dtypes import DType
from storage_core._copy import routes, staging, strided_fallbacks, transfers
from storage_core._copy.conversion import convert
from storage_core._copy.transfers import submit
from storage_core._device.context import DeviceContext
from storage_core._memory.pool import UNLIMITED
from storage_core._memory.view import StridedView, packed_view, simplified
from storage_core._placement.devices import host_context
from storage_core._placement.tiers import tiers

# How many staging buffers a piece is as large as. Pieces that the host packs are larger, since each
# piece of a transpose costs a read for each row.
_PIECE, _FETCHED_PIECE = 2, 32
# Beyond this, a call for each run takes longer than waiting to spread them on the host.
_MOST_QUEUED_RUNS = 2**14


def copy_strided(target: StridedView, source: StridedView, flags: int) -> None:
    """Copy between any two views that `copy` accepts."""
    target, source = simplified(target, source)
    to, origin = target.allocation.context, source.allocation.context
    overlaps = target.distance_from(source) is not None
    is_local = to is origin and target.dtype is source.dtype
    if is_local and not overlaps and _copy_on_device(target, source):
        return
    if overlaps and not _only_interleaved(target, source):
        # All of the source must be read before any of it is overwritten.
        with ExitStack() as stack:
            copy_strided(target, _pack(source.without_repeats(), source, stack), flags)
    elif not (is_local or overlaps) and 0 in source.strides and _can_gather(to):
        _broadcast(target, source, flags)
    else:
        _copy_in_pieces(target, source, flags)


def _only_interleaved(target: StridedView, source: StridedView) -> bool:
    """Say whether two large views share no element, so that no copy of the whole is needed."""
    if source.nbytes <= _PIECE * staging.CHUNK_BYTES or target.allocation is not source.allocation:
        return False
    return not strided_fallbacks.may_share_elements(target, source)


def _can_gather(context: DeviceContext) -> bool:
    """Say whether a device can pack elements in its own memory, with a kernel or with NumPy."""
    return context.strided_copy is not None or context.host_memory is not None


def _copy_on_device(target: StridedView, source: StridedView) -> bool:
    """Copy simplified views without leaving the device, and say whether that was possible."""
    context = target.allocation.context
    handle, source_handle = target.allocation.block.handle, source.allocation.block.handle
    if target.is_contiguous and source.is_contiguous:
        transfers.copy_disjoint(target, source)
        return True
    if context.strided_copy is not None:
        both = (
            handle,
            target.start,
            target.strides,
            source_handle,
            source.start,
            source.strides,
            source.itemsize,
            source.get_shape(),
        )
        if submit(context, target, source, context.strided_copy.copy_strided, both):
            return True
    if context.host_memory is None:
        return False
    strided_fallbacks.copy_with_numpy(target, source)
    return True


def _repeated_like(packed: StridedView, source: StridedView) -> StridedView:
    axes = zip(packed.strides, source.strides, strict=True)
    return packed.at(0, source.shape, tuple([new if old else 0 for new, old in axes]))


def _broadcast(target: StridedView, source: StridedView, flags: int) -> None:
    """Send each element to the target's device once, and repeat it there."""
    distinct, context = source.without_repeats(), target.allocation.context
    is_small = distinct.size * target.itemsize <= _PIECE * staging.CHUNK_BYTES
    with ExitStack() as stack:
        arrived = _device_scratch(context, distinct, target.dtype, stack) if is_small else None
        if arrived is None:
            _copy_in_pieces(target, source, flags)
        else:
            copy_strided(arrived, distinct, flags)
            copy_strided(target, _repeated_like(arrived, source), flags)


def _copy_in_pieces(target: StridedView, source: StridedView, flags: int) -> None:
    is_fetched = not source.is_contiguous and not _can_gather(source.allocation.context)
    is_large = is_fetched and target.is_contiguous and tiers[host_context()].limit == UNLIMITED
    most = staging.chunk_bytes() * (_FETCHED_PIECE if is_large else _PIECE)
    itemsize = source.itemsize if target.is_contiguous else max(source.itemsize, target.itemsize)
    for index, lengths in layout.pieces(target.shape, most // itemsize):
        part = target.piece(index, lengths, target.strides)
        piece = source.piece(index, lengths, source.strides)
        with ExitStack() as stack:
            packed = piece if piece.is_contiguous else _pack(piece, piece, stack)
            if part.is_contiguous:
                _copy_packed(part, packed, flags)
            else:
                _spread(part, packed, flags, stack)


def _pack(distinct: StridedView, source: StridedView, stack: ExitStack) -> StridedView:
    """Copy the `distinct` elements of `source` to scratch memory, on their device if it can."""
    context = source.allocation.context
    packed = None
    if distinct.is_contiguous or _can_gather(context):
        packed = _device_scratch(context, distinct, source.dtype, stack)
    if packed is not None:
        target, simple = simplified(packed, distinct)
        if not _copy_on_device(target, simple):
            packed.allocation.release()
            packed = None
    if packed is None:
        packed = _host_scratch(distinct, source.dtype, stack)
        strided_fallbacks.fetch(packed, distinct)
    return packed if distinct is source else _repeated_like(packed, source)


def _spread(target: StridedView, packed: StridedView, flags: int, stack: ExitStack) -> None:
    """Copy contiguous elements from anywhere to a strided target."""
    context = target.allocation.context
    runs = target.size // (target.shape[-1] if target.strides[-1] == 1 else 1)
    is_queued = context.is_host and runs <= _MOST_QUEUED_RUNS
    is_queued = is_queued and routes.can_leave_running(packed.allocation.context, target, flags)
    is_there = packed.allocation.context is context or is_queued
    if not is_there or packed.dtype is not target.dtype:
        arrived = _device_scratch(context, target, target.dtype, stack)
        if arrived is None:
            arrived = _host_scratch(target, target.dtype, stack)
        _copy_packed(arrived, packed, flags)
        packed = arrived
    target, packed = simplified(target, packed)
    if packed.allocation.context is not context or not _copy_on_device(target, packed):
        strided_fallbacks.copy_runs(target, packed)


def _copy_packed(target: StridedView, source: StridedView, flags: int) -> None:
    if target.dtype is source.dtype:
        routes.copy_bytes(target, source, flags)
    else:
        convert(target, source, flags)


def _device_scratch(
    context: DeviceContext, like: StridedView, dtype: DType, stack: ExitStack
) -> StridedView | None:
    """Allocate contiguous scratch of the shape of `like` until `stack` closes, if there is room."""
    room = staging.spare_scratch(context, like.size * dtype.itemsize)
    return None if room is None else _shaped(stack.enter_context(room), like, dtype)


def _host_scratch(like: StridedView, dtype: DType, stack: ExitStack) -> StridedView:
    room = staging.scratch(host_context(), like.size * dtype.itemsize)
    return _shaped(stack.enter_context(room), like, dtype)


def _shaped(scratch: StridedView, like: StridedView, dtype: DType) -> StridedView:
    return packed_view(scratch.allocation, 0, like.size, dtype, like.shape, False)
