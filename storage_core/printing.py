"""The values of a Storage or a Tensor as text. This never waits and never raises."""

from __future__ import annotations

import math

import numpy as np

from storage_core.dtypes import NDArray
from storage_core.interop.admission import admit_array
from storage_core.memory import ordering
from storage_core.memory.allocation import Span
from storage_core.memory.guards import Claim
from storage_core.memory.region import Region, as_array
from storage_core.streams import Stream
from storage_core.transfer import routes

# Abbreviation does not shorten many short axes, and zero strides let them describe any number.
_MOST_SHOWN = 1_000_000


def values_text(region: Region) -> str | None:
    """Return what NumPy would print, or None if the values cannot be had at once."""
    try:
        region.require_values()
        return Claim(None, region.extent(), timeout=0).run(_format, region)
    except Exception:
        return None


def _format(region: Region) -> str | None:
    if not region.size:
        return str(np.empty(0))
    if _is_being_written(region.extent()):
        return None
    options = np.get_printoptions()
    abbreviate, edge = region.size > options["threshold"], options["edgeitems"]
    # The place of the "..." is held by a second copy of the last index, which NumPy skips.
    shown = [
        [*range(edge), n - 1, *range(n - edge, n)] if abbreviate and n > 2 * edge else range(n)
        for n in region.shape
    ]
    if math.prod(map(len, shown)) > max(_MOST_SHOWN, options["threshold"]):
        return None
    offsets = np.zeros((), np.int64)
    for indices, stride in zip(shown, region.strides, strict=True):
        offsets = np.add.outer(offsets, np.array(indices, np.int64) * stride)
    distinct, places = np.unique(offsets.ravel(), return_inverse=True)
    values = _read(region, distinct)[places].reshape(offsets.shape)
    return np.array2string(values, threshold=0) if abbreviate and values.ndim else str(values)


def _is_being_written(span: Span) -> bool:
    block, end = span.allocation.block, span.start + span.nbytes
    return any(w.start < end and span.start < w.end for w in tuple(block.writers)) or any(
        mark.write and mark.start < end and span.start < mark.end and not mark.fence.done()
        for mark in block.marks
    )


def _read(region: Region, offsets: NDArray) -> NDArray:
    """Return the elements at ascending offsets from the region's first."""
    extent, itemsize = region.extent(), region.dtype.itemsize
    offsets = offsets + (region.start - extent.start) // itemsize
    place = region.allocation.place
    if place.is_host:
        ordering.follow(None, extent, write=False)  # Raises if the last write failed.
        return as_array(extent, region.dtype).take(offsets)
    values = np.empty(len(offsets), region.dtype)
    target, done = admit_array(values).region.extent(), 0
    # The current stream may be busy, and a pool or a staging slot may wait: this uses none of them.
    with Stream(place.device):
        for run in np.split(offsets, np.flatnonzero(np.diff(offsets) > 1) + 1):
            nbytes = len(run) * itemsize
            source = extent.part(int(run[0]) * itemsize, nbytes)
            routes.download(target.part(done, nbytes), source, wait=True)
            done += nbytes
    return values
