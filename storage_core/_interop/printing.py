"""The values of a Storage or a Tensor as text. This never waits and never raises."""

from __future__ import annotations

import math

import numpy as np

from storage_core._base.dtypes import NDArray
from storage_core._copy import transfers
from storage_core._memory import ordering
from storage_core._memory.view import StridedView
from storage_core._placement.access import Access
from storage_core._placement.spilling import backing_if_spilled

# An event that is recorded only now needs a moment to finish, even on an idle stream.
_NEW_EVENT_SECONDS = 0.02
# Abbreviation does not shorten many short axes, and zero strides let them describe any number.
_MOST_SHOWN = 1_000_000


def values_text(view: StridedView) -> str | None:
    """Return what NumPy would print, or None if the values cannot be had at once."""
    access = Access((view,), ())
    try:
        view.require_values()
        access.begin(0, bring_back=False)
        backing = backing_if_spilled(view.allocation)
        if backing is None:
            return _format(view)
        return None if backing.host_copy is None else values_text(view.moved_to(backing.host_copy))
    except Exception:
        return None
    finally:
        access.release()


def _format(view: StridedView) -> str | None:
    if not view.size:
        return str(np.empty(0))
    if ordering.is_being_written(view, _NEW_EVENT_SECONDS):
        return None
    options = np.get_printoptions()
    abbreviate, edge = view.size > options["threshold"], options["edgeitems"]
    # The place of the "..." is held by a second copy of the last index, which NumPy skips.
    shown = [
        [*range(edge), n - 1, *range(n - edge, n)] if abbreviate and n > 2 * edge else range(n)
        for n in view.shape
    ]
    if math.prod(map(len, shown)) > max(_MOST_SHOWN, options["threshold"]):
        return None
    offsets = np.zeros((), np.int64)
    for indices, stride in zip(shown, view.strides, strict=True):
        offsets = np.add.outer(offsets, np.array(indices, np.int64) * stride)
    distinct, places = np.unique(offsets.ravel(), return_inverse=True)
    values = _read(view, distinct)[places].reshape(offsets.shape)
    return np.array2string(values, threshold=0) if abbreviate and values.ndim else str(values)


def _read(view: StridedView, offsets: NDArray) -> NDArray:
    """Return the elements at ascending offsets from the view's first."""
    context, itemsize = view.allocation.context, view.itemsize
    ordering.wait_for(None, view, write=False, replace=False)  # Raises if the last write failed.
    if context.is_host:
        first = (view.start - view.low) // itemsize
        return np.frombuffer(view.memory(), view.dtype).take(offsets + first)
    values, done = np.empty(len(offsets) * itemsize, np.uint8), 0
    # The current stream may be busy, and a pool or a staging buffer may wait: this uses none.
    handle = None if context.streams is None else context.call_once(context.streams.create)
    try:
        for run in np.split(offsets, np.flatnonzero(np.diff(offsets) > 1) + 1):
            start, target = (
                view.start + int(run[0]) * itemsize,
                values[done:][: run.size * itemsize],
            )
            context.call_once(view.allocation.block.handle.read, start, target.data, handle)
            done += target.size
    finally:
        if handle is not None:
            context.call_once(handle.synchronize)
    transfers.count(context, 0, done)
    return values.view(view.dtype)
