"""Checks the caller's memory in `into`, before anything is written to any of it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable
from typing import Any, TypeAlias

from storage_core._base import dtypes, layout
from storage_core._interop.data import import_data
from storage_core._io.formats.entries import Entry
from storage_core._io.text import quoted
from storage_core._memory.access import Access
from storage_core._memory.view import StridedView
from storage_core._storage import Storage
from storage_core.errors import (
    CopyRequiredError,
    DTypeMismatchError,
    InvalidArgumentError,
    ShapeMismatchError,
)

Place: TypeAlias = tuple[Hashable, int, int, int]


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
    """Return an address space, the view's range there and its size: equal for the same memory."""
    allocation = view.allocation
    # Each import of external memory is an allocation of its own, so only its address tells.
    space, base = allocation.position() if allocation.block.external else (allocation, 0)
    return (allocation.context, space), base + view.low, base + view.high, view.nbytes


def last_writers(views: dict[str, StridedView]) -> dict[Place, str]:
    """Return the name that is loaded into each place. Of tied ones it is the last, as in torch."""
    writers = {place_of(view): name for name, view in views.items() if view.nbytes}
    # Views with gaps may interleave without sharing a byte, so only the others are compared.
    solid = [place for place in writers if place[2] - place[1] == place[3]]
    solid.sort(key=lambda place: (hash(place[0]), place[1]))
    for first, second in itertools.pairwise(solid):
        if first[0] == second[0] and second[1] < first[2]:
            raise InvalidArgumentError(
                f"The targets of {quoted(writers[first])} and {quoted(writers[second])} in `into` "
                "overlap in part, so one would spoil the other."
            )
    return writers
