"""Copies between a view and a file, or anything else that reads and writes host memory.

Where the host can reach the view's own memory, each byte is copied once. Otherwise the bytes pass
through staging buffers, so that one chunk is on the link while the next is read.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, TypeAlias

from storage_core._copy import routes, staging, transfers
from storage_core._copy.operations import copy, copy_guarded
from storage_core._copy.transfers import submit
from storage_core._memory.ordering import wait_for
from storage_core._memory.view import StridedView, covers_allocation
from storage_core._placement.spilling import is_spilled, obstacle_to

Read: TypeAlias = Callable[[memoryview, int], object]
"""Fills memory with the bytes from an offset on."""

# A smaller view is faster to copy twice than to write in place, the more so if it must first be
# mapped, which waits for the device.
_LEAST_IN_PLACE, _LEAST_MAPPED = 2**16, 2**20


def can_receive_in_place(target: StridedView, is_new: bool) -> bool:
    """Nothing else may use a mapped block, which is sure only of one that nobody holds yet."""
    context = target.allocation.context
    if context.host_memory is not None:
        return context.is_host or target.nbytes >= _LEAST_IN_PLACE
    return context.write_mapping is not None and is_new and target.nbytes >= _LEAST_MAPPED


def memory_to_fill(targets: list[StridedView]) -> list[memoryview]:
    """Return the bytes of guarded views that the host can address, once it may write them."""
    for target in targets:
        if target.allocation.block.pending is not None or len(target.allocation.guards) > 1:
            transfers.prepare_for_host(target, None)
    return [target.memory() for target in targets]


def receive(target: StridedView, read: Read, *, in_place: bool) -> None:
    """Fill a contiguous view that the caller guards, in place if `can_receive_in_place` said so."""
    context, began = target.allocation.context, time.perf_counter()
    if in_place and write_in_place(target, read):
        if not context.is_host:
            transfers.count(context, target.nbytes, 0)
            transfers.report("cpu", context.device, target.nbytes, began)
        return
    step = staging.chunk_bytes()
    for offset in range(0, target.nbytes, step):
        part = target.part(offset, step)
        with staging.host_buffer(context, part.nbytes) as buffer:
            read(buffer.memory(), offset)
            copy(part, buffer, routes.OWN_BUFFER)


def is_sent_in_place(view: StridedView) -> bool:
    return (
        view.allocation.context.is_host and view.is_contiguous and not is_spilled(view.allocation)
    )


def send(source: StridedView, write: Callable[[memoryview], object]) -> None:
    """Pass the packed elements of a view to `write` in chunks. The caller holds a guard on it."""
    context = source.allocation.context
    for piece in source.pieces(staging.chunk_bytes()):
        if is_sent_in_place(piece):
            wait_for(None, piece, write=False, replace=False)
            write(piece.memory())
            continue
        with staging.pinned_scratch(context, piece.nbytes) as scratch:
            packed = scratch.part(0, piece.nbytes, piece.dtype)
            copy_guarded(packed, piece, 0)
            wait_for(None, packed, write=False, replace=False)
            write(packed.memory())


def can_update_in_place(target: StridedView, nbytes: int) -> bool:
    """Say whether to map a guarded view to write `nbytes`. Nothing else may use its block."""
    allocation = target.allocation
    keeps_contents = getattr(allocation.context.write_mapping, "keeps_contents", False)
    is_worth_it = keeps_contents and nbytes >= _LEAST_MAPPED
    return is_worth_it and not obstacle_to(allocation) and covers_allocation(target)


def write_in_place(target: StridedView, read: Read, is_partial: bool = False) -> bool:
    """Give `read` the bytes of `target`, unless its backend declines to map them, and say which."""
    context, handle = target.allocation.context, target.allocation.block.handle
    mapping = context.write_mapping
    if context.host_memory is not None or mapping is None:
        transfers.prepare_for_host(target, None, is_partial=is_partial)
        read(target.memory(), 0)
        return True
    views: list[Any] = []

    def map_for_writing(stream: object) -> object:
        views.append(mapping.map_for_writing(handle, target.start, target.nbytes, stream))
        return views[0]

    try:
        if is_mapped := submit(context, target, None, map_for_writing, (), is_partial=is_partial):
            read(views[0][:], 0)
    finally:
        if views and views[0] is not NotImplemented:
            unmap = mapping.unmap_written
            submit(context, target, None, unmap, (handle, views[0]), is_partial=is_partial)
    return is_mapped
