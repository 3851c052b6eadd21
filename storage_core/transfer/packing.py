"""Packs strided elements into logical order, on their own device where it can."""

from __future__ import annotations

import numpy as np

from storage_core import layout
from storage_core.dtypes import DType, NDArray
from storage_core.memory import ordering
from storage_core.memory.allocation import Span, allocate
from storage_core.memory.place import SLOT_BYTES, host
from storage_core.memory.region import Region, as_array
from storage_core.transfer import routes
from storage_core.transfer.conversion import convert
from storage_core.transfer.routes import Mode

_PIECE_BYTES = 2 * SLOT_BYTES
# Pieces that the host packs are larger, since each piece of a transpose costs a read for each row.
_FETCHED_PIECE_BYTES = 32 * SLOT_BYTES
# A gap between elements is downloaded with them if it is smaller than this, to save a read.
_SMALL_GAP = 256


def pack(target: Span, dtype: DType, source: Region, mode: Mode) -> None:
    """Copy strided elements to a target on any device, converting if the dtypes differ."""
    place = source.allocation.place
    direct = target.allocation.place is place and dtype == source.dtype
    overlaps = target.distance_from(source.extent()) is not None
    if direct and not overlaps and _gather_in_place(target, source):
        return
    on_device = place.gather is not None or place.host_memory is not None
    done, most = 0, _PIECE_BYTES if on_device else _FETCHED_PIECE_BYTES
    # Where the two overlap, all of the source must be read before any is overwritten.
    for piece in [source] if overlaps else source.pieces(most):
        part = target.part(done * dtype.itemsize, piece.size * dtype.itemsize)
        _pack_piece(part, dtype, piece, mode, on_device=on_device)
        done += piece.size


def _pack_piece(target: Span, dtype: DType, source: Region, mode: Mode, *, on_device: bool) -> None:
    place, nbytes = source.allocation.place, source.size * source.dtype.itemsize
    if on_device:
        with allocate(place, nbytes) as scratch:
            if _gather_in_place(Span(scratch, 0, nbytes), source):
                convert(target, dtype, Span(scratch, 0, nbytes), source.dtype, mode)
                return
    with allocate(host(), nbytes) as scratch:
        packed = Span(scratch, 0, nbytes)
        _fetch(as_array(packed, _bits(source)).reshape(source.shape), source)
        convert(target, dtype, packed, source.dtype, mode)


def _gather_in_place(target: Span, source: Region) -> bool:
    """Pack without leaving the device, and say whether that was possible."""
    place, extent = source.allocation.place, source.extent()
    shape, strides = layout.simplify(source.shape, source.strides)
    if strides in ((), (1,)):
        routes.copy_disjoint(target, extent)
        return True
    if place.gather is not None and ordering.run(
        place.engine,
        target,
        extent,
        place.gather.gather,
        *(target.allocation.block.handle, target.start),
        *(source.allocation.block.handle, source.start),
        *(source.dtype.itemsize, shape, strides),
    ):
        return True
    if place.host_memory is None:
        return False
    ordering.follow(None, target, write=True)
    ordering.follow(None, extent, write=False)
    as_array(target, _bits(source)).reshape(source.shape)[...] = _strided(extent, source)
    return True


def _fetch(result: NDArray, source: Region) -> None:
    """Download strided elements, halving the widest axis until little lies between them."""
    extent = source.extent()
    if extent.nbytes <= _PIECE_BYTES and (extent.nbytes <= 2 * result.nbytes or _is_dense(source)):
        with allocate(host(), extent.nbytes) as scratch:
            arrived = Span(scratch, 0, extent.nbytes)
            routes.download(arrived, extent, wait=True)
            result[...] = _strided(arrived, source)
        return
    shape, strides = source.shape, source.strides
    axis = max(range(len(shape)), key=lambda axis: abs(strides[axis]) * (shape[axis] > 1))
    middle = shape[axis] // 2
    for first, half in zip((0, middle), np.split(result, [middle], axis), strict=True):
        _fetch(half, source.at(first * strides[axis], half.shape, strides))


def _is_dense(source: Region) -> bool:
    """Say whether only small gaps lie between the elements."""
    span = 1
    for step, length in sorted(zip(map(abs, source.strides), source.shape, strict=True)):
        if length > 1 and (step - span) * source.dtype.itemsize >= _SMALL_GAP:
            return False
        span += step * (length - 1)
    return True


def _bits(source: Region) -> DType:
    """Return a dtype of the same size that NumPy copies quickly and never alters."""
    itemsize = source.dtype.itemsize
    return np.dtype(f"u{itemsize}" if itemsize <= 8 else f"V{itemsize}")


def _strided(extent: Span, source: Region) -> NDArray:
    """View host bytes that hold the extent of `source` with its shape and strides."""
    itemsize = source.dtype.itemsize
    first = -layout.extent(source.shape, source.strides)[0] * itemsize
    strides = [stride * itemsize for stride in source.strides]
    return np.ndarray(source.shape, _bits(source), extent.memory(), first, strides)
