"""Converts packed elements to another dtype, in bounded chunks unless one kernel can do it all.

Between the host and a device the host converts, so the device holds nothing but the result.
"""

from __future__ import annotations

import numpy as np

from storage_core.dtypes import DType, name_of
from storage_core.memory import ordering, staging
from storage_core.memory.allocation import Span, allocate
from storage_core.memory.place import SLOT_BYTES
from storage_core.memory.region import as_array
from storage_core.sizes import aligned
from storage_core.transfer import routes
from storage_core.transfer.routes import Mode


def convert(
    target: Span, dtype: DType, source: Span, source_dtype: DType, mode: Mode = Mode.BLOCKING
) -> None:
    """Copy into a target that does not overlap the source, converting if the dtypes differ."""
    if dtype == source_dtype:
        routes.copy(target, source, mode)
        return
    to, origin = target.allocation.place, source.allocation.place
    if to is origin and _convert_on_device(target, dtype, source, source_dtype):
        return
    # Half a slot holds a chunk, so that one slot can hold it both before and after.
    count = SLOT_BYTES // 2 // max(dtype.itemsize, source_dtype.itemsize)
    for first in range(0, source.nbytes // source_dtype.itemsize, count):
        after = target.part(first * dtype.itemsize, count * dtype.itemsize)
        before = source.part(first * source_dtype.itemsize, count * source_dtype.itemsize)
        if to is origin or to.is_host or origin.is_host or to.convert is None:
            _convert_through_host(after, dtype, before, source_dtype)
        else:
            with allocate(to, before.nbytes) as scratch:
                arrived = Span(scratch, 0, before.nbytes)
                routes.copy(arrived, before)
                convert(after, dtype, arrived, source_dtype)
    if origin.is_host and Mode.NON_BLOCKING not in mode:
        ordering.follow(None, target, write=False)


def _convert_on_device(target: Span, dtype: DType, source: Span, source_dtype: DType) -> bool:
    """Convert without leaving the device, and say whether that was possible."""
    place = target.allocation.place
    if place.convert is not None and ordering.run(
        place.engine,
        target,
        source,
        place.convert.convert,
        *(target.allocation.block.handle, target.start, name_of(dtype)),
        *(source.allocation.block.handle, source.start, name_of(source_dtype)),
        source.nbytes // source_dtype.itemsize,
    ):
        return True
    if place.host_memory is None:
        return False
    ordering.follow(None, target, write=True, replace=True)
    ordering.follow(None, source, write=False)
    with np.errstate(all="ignore"):
        np.copyto(as_array(target, dtype), as_array(source, source_dtype), casting="unsafe")
    return True


def _convert_through_host(target: Span, dtype: DType, source: Span, source_dtype: DType) -> None:
    to, origin = target.allocation.place, source.allocation.place
    padded = aligned(source.nbytes)
    with staging.slot(origin if to.is_host else to, padded + target.nbytes) as slot:
        before = source if origin.is_host else slot.part(0, source.nbytes)
        after = target if to.is_host else slot.part(padded, target.nbytes)
        if before is not source:
            routes.download(before, source, wait=True)
        _convert_on_device(after, dtype, before, source_dtype)
        if after is not target:
            routes.upload(target, after, wait=False)
