"""Checks the caller's memory in `into`, before anything is written to any of it."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from storage_core._api.storage import Storage
from storage_core._base import dtypes, layout
from storage_core._base.layout import Axes
from storage_core._checkpoint.formats.entries import Entry
from storage_core._checkpoint.text import quoted
from storage_core._interop.data import import_data
from storage_core._memory.view import StridedView
from storage_core._placement.access import Access
from storage_core.errors import (
    CopyRequiredError,
    DTypeMismatchError,
    InvalidArgumentError,
    ShapeMismatchError,
)


class Place(NamedTuple):
    """A range of an address space, and which of its bytes a view has, in ascending order."""

    space: Hashable
    low: int
    high: int
    shape: Axes
    strides: Axes


def import_target(data: Any) -> StridedView:
    """Return a view of the caller's own memory, which this thread may write."""
    view, obstacle = import_data(data, share=True, array_method=False)
    if obstacle is not None:
        raise CopyRequiredError(f"its target in `into` cannot be written in place: {obstacle}.")
    view.require_writable()
    if view.allocation.guards:  # This raises now if one of them is this thread's read guard.
        access = Access((), (view,))
        try:
            access.begin(None, False)
        finally:
            access.end()
    return view


def fitted(view: StridedView, data: Any, entry: Entry) -> StridedView:
    """Return the view of `data` that takes the tensor. An encoded `entry` is to be decoded."""
    if isinstance(data, Storage) and view.size == math.prod(entry.shape):
        view = view.at(0, entry.shape, layout.c_strides(entry.shape))
    stored = view.dtype if entry.dtype is None else entry.dtype
    if stored is not view.dtype and not all(map(dtypes.is_floating, (stored, view.dtype))):
        raise DTypeMismatchError(
            f"it loads as {stored}, and its target in `into` is {view.dtype}. Only floats convert.",
            view.dtype,
            stored,
        )
    if view.shape != entry.shape:
        raise ShapeMismatchError(
            f"it has the shape {entry.shape}, and its target in `into` has {view.shape}."
        )
    return view


def place_of(view: StridedView) -> Place:
    """Return where a view's bytes lie, which is equal for views of the same bytes."""
    allocation = view.allocation
    # Each import of external memory is an allocation of its own, so only its address tells.
    space, base = allocation.position() if allocation.block.external else (allocation, 0)
    shape: Axes = (view.nbytes,)
    strides: Axes = (1,)
    if view.high - view.low != view.nbytes:
        steps = (*(stride * view.itemsize for stride in view.strides), 1)
        shape, _, strides, _, _ = layout.simplify_pair((*view.shape, view.itemsize), steps, steps)
    return Place((allocation.context, space), base + view.low, base + view.high, shape, strides)


def last_writers(views: dict[str, StridedView]) -> dict[Place, str]:
    """Return the name that is loaded into each place. Of tied ones it is the last, as in torch."""
    writers = {place_of(view): name for name, view in views.items() if view.nbytes}
    by_space: dict[Hashable, list[Place]] = {}
    for place in sorted(writers, key=lambda place: place.low):
        earlier = [other for other in by_space.get(place.space, ()) if other.high > place.low]
        for other in earlier:
            if _share_a_byte(other, place):
                raise InvalidArgumentError(
                    f"The targets of {quoted(writers[other])} and {quoted(writers[place])} in "
                    "`into` overlap in part, so one would spoil the other."
                )
        by_space[place.space] = [*earlier, place]
    return writers


def _share_a_byte(first: Place, second: Place) -> bool:
    """Views with gaps may interleave. NumPy tells by the geometry of stand-ins, never reading."""
    line = as_strided(np.zeros(1, np.uint8), (first.high - first.low,), (1,))
    one, other = (
        as_strided(line[p.low - first.low :], p.shape, p.strides) for p in (first, second)
    )
    return bool(np.shares_memory(one, other))
