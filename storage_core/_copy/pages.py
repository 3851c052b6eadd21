"""Copies chosen places of one axis, such as the pages of a cache: the work of `take` and `put`."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from storage_core._base import layout
from storage_core._copy import routes, staging, streaming, strided_fallbacks, transfers
from storage_core._copy.operations import copy_guarded, make_room_for
from storage_core._copy.strided import copy_strided
from storage_core._copy.transfers import submit
from storage_core._device.context import DeviceContext
from storage_core._memory.allocation import adopt
from storage_core._memory.view import StridedView, packed_view
from storage_core._placement.access import Access, guarded
from storage_core._placement.spilling import backing_if_spilled, is_spilled

Indices: TypeAlias = npt.NDArray[np.int64]

# How many pieces one batch may list.
_MOST_PIECES = 1 << 16


class Pages(NamedTuple):
    """The places `indices`, which are in range, of the first axis of `view`."""

    view: StridedView
    indices: Indices

    @property
    def page_bytes(self) -> int:
        return self.view.nbytes // self.view.shape[0]

    def part(self, first: int, count: int) -> Pages:
        return Pages(self.view, self.indices[first : first + count])

    def run(self, first: int, count: int) -> StridedView:
        """View `count` consecutive pages, from that of `indices[first]` on."""
        view = self.view
        offset = int(self.indices[first]) * view.strides[0]
        return view.at(offset, (count, *view.shape[1:]), view.strides)

    def is_one_run(self) -> bool:
        return bool((np.diff(self.indices) == 1).all())


def axis_first(view: StridedView, axis: int) -> StridedView:
    shape, strides = list(view.shape), list(view.strides)
    return view.at(0, (shape.pop(axis), *shape), (strides.pop(axis), *strides))


def copy_pages(target: Pages, source: Pages, flags: int = 0) -> None:
    """Copy each page of `source` to the matching one of `target`, reading all before writing any.

    Their pages have one shape and dtype, and no index of the target is repeated.
    """
    to, origin = target.view.allocation.context, source.view.allocation.context
    if not to.is_meta:
        source.view.require_values()
    nbytes = len(target.indices) and len(target.indices) * target.page_bytes
    began = time.perf_counter()
    if is_spilled(target.view.allocation):
        make_room_for(target.view)
    access = Access((source.view,), (target.view,))
    guarded(access, _copy_guarded, access, target, source, nbytes, flags, bring_back=False)
    transfers.report(origin.device, to.device, nbytes, began)


def _copy_guarded(access: Access, target: Pages, source: Pages, nbytes: int, flags: int) -> None:
    if nbytes:
        access.bring_back(() if is_spilled(source.view.allocation) else access.reads)
    to, origin = target.view.allocation.context, source.view.allocation.context
    backing = backing_if_spilled(source.view.allocation) if nbytes else None
    if to.is_meta:
        transfers.count(to, nbytes if origin.is_host or backing else 0, 0)
    elif backing is not None and backing.host_copy is not None:
        copy_pages(target, Pages(source.view.moved_to(backing.host_copy), source.indices), flags)
    elif backing is not None:
        _copy_each(target, source, flags, copy_guarded)
    elif nbytes and _may_overwrite(target, source):
        with staging.scratch(origin, nbytes) as scratch:
            aside = _packed(scratch, source)
            _move(aside, source, flags)
            _move(target, aside, flags)
    elif nbytes:
        _move(target, source, flags)


def _may_overwrite(target: Pages, source: Pages) -> bool:
    distance = target.view.distance_from(source.view)
    if distance is None:
        return False
    is_same_tensor = distance == 0 and (target.view.shape, target.view.strides) == (
        source.view.shape,
        source.view.strides,
    )
    return not is_same_tensor or bool(np.isin(target.indices, source.indices).any())


def _move(target: Pages, source: Pages, flags: int) -> None:
    """Copy pages that do not overlap. Between devices they travel packed, in bounded chunks."""
    to, origin = target.view.allocation.context, source.view.allocation.context
    if to is origin:
        if not _batch(target, source):
            _copy_each(target, source, flags)
        return
    if origin.is_host and not flags and _spread_in_place(target, source):
        return
    packs = not source.is_one_run() and _has_batches(origin)
    # The host would have to wait for the pages before it could spread them.
    is_queued = routes.can_leave_running(origin, target.view, flags)
    spreads = not (target.is_one_run() or is_queued) and _has_batches(to)
    per_chunk = 2 * staging.chunk_bytes() // target.page_bytes
    if not (packs or spreads) or per_chunk < 2:
        _copy_each(target, source, flags)
        return
    for first in range(0, len(target.indices), per_chunk):
        there, here = target.part(first, per_chunk), source.part(first, per_chunk)
        nbytes = len(here.indices) * here.page_bytes
        room = staging.spare_scratch(origin if packs else to, nbytes)
        if room is None:
            _copy_each(there, here, flags)
            continue
        with room as scratch:
            middle = _packed(scratch, here)
            _move(middle, here, flags)
            _move(there, middle, flags)


def _spread_in_place(target: Pages, source: Pages) -> bool:
    """Copy from the host straight into a device's mapped memory, and say if that was possible."""
    view, nbytes = target.view, len(target.indices) * target.page_bytes

    def spread(memory: memoryview, _: int) -> None:
        mapped = adopt(source.view.allocation.context, memory, len(memory), None)
        _move(Pages(view.moved_to(mapped), target.indices), source, 0)
        transfers.count(view.allocation.context, nbytes, 0)

    if target.is_one_run() or not streaming.can_update_in_place(view, nbytes):
        return False
    return streaming.write_in_place(view.extent(), spread, is_partial=True)


def _packed(scratch: StridedView, like: Pages) -> Pages:
    count, view = len(like.indices), like.view
    size, shape = scratch.nbytes // view.itemsize, (count, *view.shape[1:])
    packed = packed_view(scratch.allocation, 0, size, view.dtype, shape, False)
    return Pages(packed, np.arange(count, dtype=np.int64))


def _has_batches(context: DeviceContext) -> bool:
    return context.batch_copy is not None or context.host_memory is not None


def _batch(target: Pages, source: Pages) -> bool:
    """Copy within one device in a few calls, and say whether that was possible."""
    to, origin = target.view, source.view
    context, itemsize = to.allocation.context, to.itemsize
    if not _has_batches(context) or (target.is_one_run() and source.is_one_run()):
        return False
    # A page is cut into pieces that are unbroken on both ends.
    shape, offset, strides, source_offset, source_strides = layout.simplify_pair(
        to.shape[1:], to.strides[1:], origin.strides[1:]
    )
    nbytes = itemsize
    if shape and strides[-1] == source_strides[-1] == 1:
        nbytes, shape = shape[-1] * itemsize, shape[:-1]
    per_batch = _MOST_PIECES // (target.page_bytes // nbytes)
    if not per_batch:
        return False
    within = _offsets(to.start + offset * itemsize, shape, strides, itemsize)
    source_within = _offsets(
        origin.start + source_offset * itemsize, shape, source_strides, itemsize
    )
    handle, source_handle = to.allocation.block.handle, origin.allocation.block.handle
    for first in range(0, len(target.indices), per_batch):
        there, here = target.part(first, per_batch), source.part(first, per_batch)
        offsets = np.add.outer(there.indices * _page_step(to), within).ravel()
        source_offsets = np.add.outer(here.indices * _page_step(origin), source_within).ravel()
        arguments = handle, offsets, source_handle, source_offsets, nbytes
        kernel = context.batch_copy
        if kernel is not None and submit(
            context, to, origin, kernel.copy_batch, arguments, is_partial=True
        ):
            continue
        if context.host_memory is None:
            _copy_each(there, here, 0)
        else:
            transfers.prepare_for_host(to, origin, is_partial=True)
            strided_fallbacks.copy_pieces_with_numpy(to, offsets, origin, source_offsets, nbytes)
    return True


def _page_step(view: StridedView) -> int:
    return view.strides[0] * view.itemsize if view.shape[0] > 1 else 0


def _offsets(start: int, shape: layout.Axes, strides: layout.Axes, itemsize: int) -> Indices:
    """List in C order the byte offset of each element of `shape`."""
    offsets = np.array([start], np.int64)
    for length, stride in zip(shape, strides, strict=False):
        steps = np.arange(length, dtype=np.int64) * (stride * itemsize)
        offsets = np.add.outer(offsets, steps).ravel()
    return offsets


def _copy_each(
    target: Pages,
    source: Pages,
    flags: int,
    copy: Callable[[StridedView, StridedView, int], None] = copy_strided,
) -> None:
    """Make one copy for each run of pages that are consecutive on both ends."""
    breaks = np.flatnonzero((np.diff(target.indices) != 1) | (np.diff(source.indices) != 1)) + 1
    starts = [0, *breaks.tolist()]
    for first, end in zip(starts, [*starts[1:], len(target.indices)], strict=True):
        copy(target.run(first, end - first), source.run(first, end - first), flags)
