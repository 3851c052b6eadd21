"""Packs strided elements into logical order, on their own device where it can."""

from __future__ import annotations

from storage_core import layout
from storage_core.dtypes import DType
from storage_core.memory import ordering
from storage_core.memory.allocation import Span, allocate
from storage_core.memory.place import SLOT_BYTES, host
from storage_core.memory.region import Region, as_array
from storage_core.transfer import routes
from storage_core.transfer.conversion import convert
from storage_core.transfer.fetching import bits, fetch, strided
from storage_core.transfer.routes import Mode

_PIECE_BYTES = 2 * SLOT_BYTES
# Pieces that the host packs are larger, since each piece of a transpose costs a read for each row.
_FETCHED_PIECE_BYTES = 32 * SLOT_BYTES


def pack(target: Span, dtype: DType, source: Region, mode: Mode) -> None:
    """Copy strided elements to a target on any device, converting if the dtypes differ."""
    place = source.allocation.place
    direct = target.allocation.place is place and dtype == source.dtype
    overlaps = target.distance_from(source.extent()) is not None
    if direct and not overlaps and _gather_on_device(target, source):
        return
    on_device = place.gather is not None or place.host_memory is not None
    done, most = 0, _PIECE_BYTES if on_device else _FETCHED_PIECE_BYTES
    # Where the two overlap, all of the source must be read before any is overwritten.
    for piece in [source] if overlaps else source.pieces(most):
        part = target.part(done * dtype.itemsize, piece.size * dtype.itemsize)
        _pack_piece(part, dtype, piece, mode, on_device=on_device)
        done += piece.size


def _pack_piece(target: Span, dtype: DType, source: Region, mode: Mode, *, on_device: bool) -> None:
    place, nbytes = source.allocation.place, source.nbytes
    if on_device:
        with allocate(place, nbytes) as scratch:
            if _gather_on_device(Span(scratch, 0, nbytes), source):
                convert(target, dtype, Span(scratch, 0, nbytes), source.dtype, mode)
                return
    with allocate(host(), nbytes) as scratch:
        packed = Span(scratch, 0, nbytes)
        fetch(as_array(packed, bits(source)).reshape(source.shape), source)
        convert(target, dtype, packed, source.dtype, mode)


def _gather_on_device(target: Span, source: Region) -> bool:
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
    ordering.follow(None, target, write=True, replace=True)
    ordering.follow(None, extent, write=False)
    as_array(target, bits(source)).reshape(source.shape)[...] = strided(extent, source)
    return True
