"""Checks the arguments of a write into a Storage or a Tensor, before any byte of it changes."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

from storage_core._base.dtypes import check_conversion
from storage_core._base.layout import Axes
from storage_core._base.sizes import as_integer
from storage_core._copy.operations import copy
from storage_core._copy.pages import Indices, Pages, axis_first, copy_pages
from storage_core._interop.data import import_data
from storage_core._interop.exportable import to_numpy
from storage_core._memory.view import StridedView, packed_view
from storage_core._placement.allocating import allocate
from storage_core.errors import (
    DTypeMismatchError,
    InvalidArgumentError,
    OutOfBoundsError,
    ShapeMismatchError,
)

SCALARS = (int, float, np.generic, numbers.Number)
"""What `x[key] = value` fills with. Anything else is copied."""


def require_dtype(target: StridedView, source: StridedView, convert: bool | None) -> None:
    """Raise unless the dtypes are equal or may be converted. `convert` is None if none can be."""
    if source.dtype is target.dtype:
        return
    if convert:
        check_conversion(source.dtype, target.dtype)
        return
    advice = f'onvert the source first with to(dtype="{target.dtype}").'
    raise DTypeMismatchError(
        f"The target holds {target.dtype} and the source {source.dtype}. "
        + (f"C{advice}" if convert is None else f"Pass convert=True to copy_from, or c{advice}"),
        expected=target.dtype,
        got=source.dtype,
    )


def broadcast(view: StridedView, shape: Axes) -> StridedView:
    """Show `view` in `shape` by NumPy's rule: a missing axis, or one of length 1, repeats."""
    lengths, extra = view.shape, len(shape) - len(view.shape)
    strides = [0] * extra
    for axis in range(max(-extra, 0), len(lengths)):
        if lengths[axis] == shape[axis + extra]:
            strides.append(view.strides[axis])
        elif lengths[axis] == 1:
            strides.append(0)
    # An assignment may also drop leading axes of length 1.
    if len(strides) != len(shape) or any(length != 1 for length in lengths[: max(-extra, 0)]):
        raise ShapeMismatchError(
            f"Shape {lengths} cannot be broadcast to {shape}. Counted from the last, each of its "
            "axes must be as long, or of length 1."
        )
    return view.at(0, shape, tuple(strides))


def take(view: StridedView, indices: object, axis: int) -> StridedView:
    axis = _as_axis(axis, view.shape)
    chosen = _as_indices(indices, view.shape[axis], "indices")
    shape = (*view.shape[:axis], len(chosen), *view.shape[axis + 1 :])
    count = view.size // view.shape[axis] * len(chosen) if len(chosen) else 0
    allocation = allocate(view.allocation.context, count * view.itemsize)
    try:
        result = packed_view(allocation, 0, count, view.dtype, shape, False)
        _copy_places(result, range(len(chosen)), view, chosen, axis, 0)
    except BaseException:
        allocation.release()
        raise
    return result


def put(
    target: StridedView, indices: object, src: object, axis: int, source_indices: object, flags: int
) -> None:
    target.require_writable()
    axis = _as_axis(axis, target.shape)
    places = _as_indices(indices, target.shape[axis], "indices")
    if not isinstance(places, range):
        ordered = np.sort(places)
        if len(repeated := ordered[1:][ordered[1:] == ordered[:-1]]):
            raise InvalidArgumentError(f"Place {repeated[0]} is in indices twice. Name it once.")
    source = import_data(src, target.dtype)[0]
    require_dtype(target, source, None)
    if len(source.shape) != len(target.shape) or _others(source, axis) != _others(target, axis):
        raise ShapeMismatchError(
            f"The source's shape {source.shape} must match {target.shape} on all axes but {axis}."
        )
    if source_indices is None:
        origins: Indices | range = range(source.shape[axis])
        given = f"axis {axis} of the source has {source.shape[axis]}"
    else:
        origins = _as_indices(source_indices, source.shape[axis], "source_indices")
        given = f"source_indices has {len(origins)}"
    if len(origins) != len(places):
        raise ShapeMismatchError(f"indices names {len(places)} places, but {given}.")
    _copy_places(target, places, source, origins, axis, flags)


def _copy_places(
    target: StridedView,
    places: Indices | range,
    source: StridedView,
    origins: Indices | range,
    axis: int,
    flags: int,
) -> None:
    if isinstance(places, range) and isinstance(origins, range):
        copy(_sliced(target, places, axis), _sliced(source, origins, axis), flags)
    else:
        there = Pages(axis_first(target, axis), np.asarray(places, np.int64))
        copy_pages(there, Pages(axis_first(source, axis), np.asarray(origins, np.int64)), flags)


def _sliced(view: StridedView, places: range, axis: int) -> StridedView:
    shape = (*view.shape[:axis], len(places), *view.shape[axis + 1 :])
    return view.at(places.start * view.strides[axis] if view.nbytes else 0, shape, view.strides)


def _others(view: StridedView, axis: int) -> Axes:
    return view.shape[:axis] + view.shape[axis + 1 :]


def _as_axis(axis: int, shape: Axes) -> int:
    axis = as_integer(axis, "axis")
    if not -len(shape) <= axis < len(shape):
        raise InvalidArgumentError(f"Shape {shape} has no axis {axis}.")
    return axis % len(shape)


def _as_indices(data: Any, length: int, what: str) -> Indices | range:
    """Read one-dimensional integers, check their range, and count them all from the front.

    Consecutive ones in a list, such as the place of one token, come as a range: they are a slice.
    """
    if isinstance(data, list | tuple | range):
        is_plain = set(map(type, data)) <= {int}
        values: Any = data if is_plain else [as_integer(i, f"Each of {what}") for i in data]
        lowest, highest = min(values, default=0), max(values, default=-1)
    else:
        view = import_data(data)[0]
        if view.dtype.kind not in "iu" or len(view.shape) != 1:
            raise InvalidArgumentError(
                f"{what} must be one row of integers, not {view.dtype} in shape {view.shape}."
            )
        values = to_numpy(view)
        lowest, highest = (int(values.min()), int(values.max())) if len(values) else (0, -1)
    if lowest < -length or highest >= length:
        wrong = lowest if lowest < -length else highest
        raise OutOfBoundsError(f"Index {wrong} in {what} is outside an axis of length {length}.")
    run = range(lowest, highest + 1)
    if type(values) is list and lowest >= 0 and len(run) == len(values) and values == list(run):
        return run
    indices = np.array(values, np.int64)
    return np.where(indices < 0, indices + length, indices) if lowest < 0 else indices
