"""Checks the caller's memory in `into`, before anything is written to any of it."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Mapping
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


def flattened(into: Mapping[str, Any]) -> dict[str, Any]:
    """Replace each `_extra_state` of a state dict, which may be any object, by the arrays in it."""
    flat: dict[str, Any] = {}
    for name, target in into.items():
        flat.update(_arrays(name, target) if name.endswith("_extra_state") else [(name, target)])
    return flat


def _arrays(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if hasattr(value, "__dlpack__"):
        yield name, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _arrays(f"{name}.{key}", item)


def typed(entry: Entry, target: StridedView | None) -> Entry:
    """Give a tensor whose file does not name its dtype that of its target, if it may be that."""
    if target is None or entry.encoding is None:
        return entry
    is_candidate = dtypes.name_of(target.dtype) in entry.encoding.candidates
    return entry._replace(dtype=target.dtype, encoding=None) if is_candidate else entry


def import_target(data: Any) -> StridedView:
    """Return a view of the caller's own memory, which this thread may write."""
    if isinstance(data, Mapping):
        raise InvalidArgumentError("`into` must be flat. Name each target as in 'model.weight'.")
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
    groups: list[list[Place]] = []  # The ranges in each are joined by overlaps.
    latest: dict[Hashable, tuple[list[Place], int]] = {}
    for place in sorted(writers, key=lambda place: place.low):
        group, high = latest.get(place.space, ([], place.low))
        if place.low >= high:
            groups.append(group := [])
        group.append(place)
        latest[place.space] = group, max(high, place.high)
    for pair in (pair for group in groups if len(group) > 1 for pair in _suspects(group)):
        first, second = sorted(pair, key=lambda place: place.low)
        if second.low < first.high and _share_a_byte(first, second):
            raise InvalidArgumentError(
                f"The targets of {quoted(writers[first])} and {quoted(writers[second])} in "
                "`into` overlap in part, so one would spoil the other."
            )
    return writers


def _suspects(places: list[Place]) -> Iterator[tuple[Place, Place]]:
    """Yield the pairs that may share a byte. Columns differ in address modulo a row."""

    def width(place: Place, period: int) -> int:
        reach = sum((n - 1) * (s % period) for n, s in zip(place.shape, place.strides, strict=True))
        return min(reach + 1, period)

    periods = {max(stride, 1) for stride in places[len(places) // 2].strides}
    period = min(periods, key=lambda each: sum(width(place, each) for place in places) / each)
    # Each is also listed one period earlier, in case it wraps around.
    starts = [(p.low % period - back, p) for p in places for back in (0, period)]
    open_until: list[tuple[int, Place]] = []
    for start, place in sorted(starts, key=lambda each: each[0]):
        open_until = [each for each in open_until if each[0] > start]
        if start >= 0:
            yield from ((other, place) for _, other in open_until)
        open_until.append((start + width(place, period), place))


def _share_a_byte(first: Place, second: Place) -> bool:
    """Views with gaps may interleave. NumPy tells by the geometry of stand-ins, never reading."""
    line = as_strided(np.zeros(1, np.uint8), (first.high - first.low,), (1,))
    one, other = (
        as_strided(line[p.low - first.low :], p.shape, p.strides) for p in (first, second)
    )
    return bool(np.shares_memory(one, other))
