"""Converts packed elements to another dtype, in bounded chunks unless one kernel can do it all.

Between the host and a card, the narrower dtype crosses the link if a chunk of it fits on the card.
Otherwise the host converts, so the device holds nothing but the result.
"""

from __future__ import annotations

import numpy as np

from storage_core._base.dtypes import name_of
from storage_core._base.sizes import aligned
from storage_core._copy import routes, staging, transfers
from storage_core._copy.transfers import submit
from storage_core._device.context import DeviceContext
from storage_core._memory.ordering import wait_for
from storage_core._memory.view import StridedView
from storage_core.backend import Convert


def convert(target: StridedView, source: StridedView, flags: int = 0) -> None:
    """Copy between contiguous views of different dtypes, which do not overlap."""
    to, origin = target.allocation.context, source.allocation.context
    if to is origin and _convert_on_device(target, source):
        return
    kernel = _kernel_for(to, name_of(target.dtype), name_of(source.dtype))
    # Half a staging buffer holds a chunk, so that one buffer can hold it both before and after.
    count = staging.chunk_bytes() // 2 // max(target.itemsize, source.itemsize)
    for first in range(0, source.size, count):
        after = target.part(first * target.itemsize, count * target.itemsize, target.dtype)
        before = source.part(first * source.itemsize, count * source.itemsize, source.dtype)
        if convert_beyond_link(after, before, flags):
            continue
        if to is origin or to.is_host or origin.is_host or kernel is None:
            _convert_through_host(after, before)
        else:
            with staging.scratch(to, before.nbytes) as scratch:
                routes.copy_bytes(scratch, before)
                convert(after, scratch.part(0, before.nbytes, before.dtype))
    if origin.is_host and not flags & routes.NON_BLOCKING:
        wait_for(None, target, write=False, replace=False)


def convert_beyond_link(target: StridedView, source: StridedView, flags: int) -> bool:
    """Convert a chunk on a card, if the host has the narrower end. Say whether that was done."""
    narrow, wide = (source, target) if source.itemsize < target.itemsize else (target, source)
    card = wide.allocation.context
    if (
        not narrow.allocation.context.is_host
        or narrow.itemsize == wide.itemsize
        or wide.dtype.kind == "c"
        or _kernel_for(card, name_of(target.dtype), name_of(source.dtype)) is None
        # Staging pays only where the device has memory of its own.
        or card.pinning is None
        or card.pinning.stage_from is None
    ):
        return False
    room = staging.spare_scratch(card, narrow.nbytes)
    if room is None:
        return False
    with room as scratch:
        middle = scratch.part(0, narrow.nbytes, narrow.dtype)
        if narrow is source:
            routes.copy_bytes(middle, source, flags | routes.NON_BLOCKING)
            return _convert_on_device(target, middle)
        if not _convert_on_device(middle, source):
            return False
        routes.copy_bytes(target, middle, flags)
        return True


def _kernel_for(context: DeviceContext, name: str, source_name: str) -> Convert | None:
    known = context.convertible
    return context.convert if name in known and source_name in known else None


def _convert_on_device(target: StridedView, source: StridedView) -> bool:
    """Convert without leaving the device, and say whether that was possible."""
    context = target.allocation.context
    name, source_name = name_of(target.dtype), name_of(source.dtype)
    kernel = _kernel_for(context, name, source_name)
    if kernel is not None:
        arguments = (
            target.allocation.block.handle,
            target.start,
            name,
            source.allocation.block.handle,
            source.start,
            source_name,
            source.nbytes // source.itemsize,
        )
        if submit(context, target, source, kernel.convert, arguments):
            return True
    if context.host_memory is None:
        return False
    transfers.prepare_for_host(target, source)
    after = np.frombuffer(target.memory(), target.dtype)
    with np.errstate(all="ignore"):
        np.copyto(after, np.frombuffer(source.memory(), source.dtype), casting="unsafe")
    return True


def _convert_through_host(target: StridedView, source: StridedView) -> None:
    to, origin = target.allocation.context, source.allocation.context
    padded = 0 if origin.is_host else aligned(source.nbytes)
    needed = padded + (0 if to.is_host else target.nbytes)
    with staging.host_buffer(origin if to.is_host else to, needed) as buffer:
        before = source if origin.is_host else buffer.part(0, source.nbytes, source.dtype)
        after = target if to.is_host else buffer.part(padded, target.nbytes, target.dtype)
        if before is not source:
            transfers.download(before, source, wait=True)
        _convert_on_device(after, before)
        if after is not target:
            transfers.upload(target, after, wait=False)
