"""Strided copies for devices that have no kernel for them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from numpy.lib.stride_tricks import as_strided

from storage_core._base import layout
from storage_core._base.dtypes import DType, NDArray
from storage_core._copy import routes, staging, transfers
from storage_core._copy.transfers import FLUSH, WAIT, submit
from storage_core._memory.allocation import Backing
from storage_core._memory.view import StridedView, packed_view, simplified, strided_view
from storage_core._placement.devices import host_context

_LARGEST_READ = 2 * staging.CHUNK_BYTES
# A gap between elements is downloaded with them if it is smaller than this, to save a read.
_SMALL_GAP = 256
# The same from a disk or a checkpoint, where each read costs more.
_SMALL_STORED_GAP = 2**16


def copy_with_numpy(target: StridedView, source: StridedView) -> None:
    """Copy between views of one shape and dtype in memory that the host can address."""
    transfers.prepare_for_host(target, source)
    target.unowned_array(_bits(target))[...] = source.unowned_array(_bits(source))


def copy_pieces_with_numpy(
    target: StridedView, offsets: NDArray, source: StridedView, source_offsets: NDArray, nbytes: int
) -> None:
    """Do `BatchCopy`'s work in memory that the host can address."""

    def piece_at_each_byte(view: StridedView) -> NDArray:
        shape = (view.high - nbytes + 1, nbytes)
        return np.ndarray(shape, np.uint8, view.allocation.memory(), 0, (1, 1))

    to, origin = piece_at_each_byte(target), piece_at_each_byte(source)
    step = max(_LARGEST_READ // nbytes, 1)  # NumPy gathers into a temporary array.
    for first in range(0, len(offsets), step):
        if step == 1:
            to[offsets[first]] = origin[source_offsets[first]]
        else:
            to[offsets[first : first + step]] = origin[source_offsets[first : first + step]]


def fetch(target: StridedView, source: StridedView) -> None:
    """Download strided elements into new host memory, with little of what lies between them."""
    download = partial(transfers.download, wait=True)
    _fetch_into(target.unowned_array(_bits(target)), source, download, _SMALL_GAP)


def read_in_pieces(
    target: StridedView, source: StridedView, backing: Backing
) -> Iterator[tuple[StridedView, StridedView]]:
    """Give each part of `target`, with its elements of a spilled source in host scratch memory."""

    def read(scratch: StridedView, span: StridedView) -> None:
        backing.read_into(scratch.allocation, scratch.start, span.start, span.nbytes)

    source, target = simplified(source, target)  # In the order of the file.
    for index, lengths in layout.pieces(source.shape, staging.chunk_bytes() // source.itemsize):
        piece = source.piece(index, lengths, source.strides)
        with staging.scratch(host_context(), piece.nbytes) as scratch:
            packed = packed_view(scratch.allocation, 0, piece.size, piece.dtype, lengths, False)
            if piece.is_contiguous:
                read(packed, piece)
            else:
                _fetch_into(packed.unowned_array(_bits(packed)), piece, read, _SMALL_STORED_GAP)
            yield target.piece(index, lengths, target.strides), packed


def copy_runs(target: StridedView, source: StridedView) -> None:
    """Spread packed elements, over a target with a call for each run.

    They are on its device or the host or, if the target is pinned, on the device that pinned it.
    """
    shape, strides, itemsize = target.shape, target.strides, target.itemsize
    run = itemsize
    if strides[-1] == 1:
        run, shape, strides = shape[-1] * itemsize, shape[:-1], strides[:-1]
    handle, source_handle = target.allocation.block.handle, source.allocation.block.handle
    steps = [range(0, n * s * itemsize, s * itemsize) for n, s in zip(shape, strides, strict=True)]

    def runs() -> Iterator[tuple[int, int]]:
        for number, offsets in enumerate(itertools.product(*steps)):
            yield target.start + sum(offsets), number * run

    def copy_from(stream: object) -> None:
        for offset, done in runs():
            handle.copy_from(offset, source_handle, source.start + done, run, stream)

    def write(memory: memoryview, stream: object) -> None:
        for offset, done in runs():
            handle.write(offset, memory[done : done + run], stream)

    def read(memory: memoryview, stream: object) -> None:
        for offset, done in runs():
            source_handle.read(source.start + done, memory[offset : offset + run], stream)

    context, origin = target.allocation.context, source.allocation.context
    if origin is context:
        submit(context, target, source, copy_from, ())
    elif context.is_host:
        submit(origin, target, source, read, (target.allocation.memory(),), FLUSH)
        transfers.count(origin, 0, source.nbytes)
        routes.finish_if_exported(target)
    else:
        submit(context, target, source, write, (source.memory(),), WAIT)
        transfers.count(context, source.nbytes, 0)


def may_share_elements(first: StridedView, second: StridedView) -> bool:
    """Have NumPy decide for two views of one allocation. Where that is hard, it says yes."""
    # These arrays describe addresses only. Nothing reads their elements.
    anchor = np.empty(1, np.uint8)
    whole = as_strided(anchor, (max(first.high, second.high),), (1,))
    one, other = (
        as_strided(
            whole[view.start :],
            (*view.shape, view.itemsize),
            (*(stride * view.itemsize for stride in view.strides), 1),
        )
        for view in (first, second)
    )
    return bool(np.may_share_memory(one, other, max_work=10_000))  # type: ignore[arg-type]


def _fetch_into(
    result: NDArray,
    source: StridedView,
    read: Callable[[StridedView, StridedView], None],
    small_gap: int,
) -> None:
    """Halve the widest axis until the elements lie close together, and read their whole range."""
    nbytes = source.high - source.low
    is_dense = layout.widest_gap(source.shape, source.strides) * source.itemsize < small_gap
    if nbytes <= 2 * staging.chunk_bytes() and (nbytes <= 2 * result.nbytes or is_dense):
        with staging.scratch(host_context(), nbytes) as scratch:
            read(scratch, source.extent())
            geometry = source.start - source.low, source.dtype, source.shape, source.strides
            arrived = strided_view(scratch.allocation, *geometry, False)
            result[...] = arrived.unowned_array(result.dtype)
        return
    shape, strides = source.shape, source.strides
    axis = max(range(len(shape)), key=lambda axis: abs(strides[axis]) * (shape[axis] > 1))
    middle = shape[axis] // 2
    for first, half in zip((0, middle), np.split(result, [middle], axis), strict=True):
        _fetch_into(half, source.at(first * strides[axis], half.shape, strides), read, small_gap)


def _bits(view: StridedView) -> DType:
    """Return a dtype of the same size that NumPy copies quickly and never alters."""
    return np.dtype(f"u{view.itemsize}" if view.itemsize <= 8 else f"V{view.itemsize}")
