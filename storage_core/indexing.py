"""Turns what users write for indices, axes and shapes into layouts, by NumPy's rules."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from typing import Any

from storage_core.errors import InvalidArgumentError, OutOfBoundsError, ShapeMismatchError
from storage_core.layout import MAX_AXES, Axes
from storage_core.sizes import as_integer


def as_axes(values: Any, what: str) -> Axes:
    """Read one integer for each axis. A lone integer stands for a single axis."""
    try:
        items = tuple(itertools.islice(values, MAX_AXES + 1))
    except TypeError:
        items = (values,)
    if len(items) > MAX_AXES:
        raise InvalidArgumentError(f"There can be at most {MAX_AXES} axes, and {what} has more.")
    return tuple(as_integer(item, f"Each item of {what}") for item in items)


def as_variadic_axes(values: tuple[int | Iterable[int], ...], what: str) -> Axes:
    """Read the arguments of both `f(2, 3)` and `f((2, 3))`."""
    return as_axes(values[0] if len(values) == 1 else values, what)


def clamp(key: slice, length: int) -> range:
    """Return the indices that a slice selects."""
    try:
        return range(*key.indices(length))
    except (TypeError, ValueError):
        raise InvalidArgumentError(
            f"A slice takes integers or None, and a step other than 0, not {key!r}."
        ) from None


def select(shape: Axes, strides: Axes, key: object) -> tuple[int, Axes, Axes]:
    """Apply a basic index, and return the offset, shape and strides of the result."""
    offset, axis = 0, 0
    lengths, steps = [], []
    for item in _one_for_each_axis(key, len(shape)):
        if item is None:
            lengths.append(1)
            steps.append(0)
            continue
        length, stride = shape[axis], strides[axis]
        if isinstance(item, slice):
            chosen = clamp(item, length)
            offset += chosen.start * stride
            lengths.append(len(chosen))
            steps.append(stride * chosen.step if len(chosen) > 1 else stride)
        else:
            index = as_integer(item, "An index other than a slice, None or ...")
            if not -length <= index < length:
                raise OutOfBoundsError(f"Index {index} is outside axis {axis} of shape {shape}.")
            offset += index % length * stride
        axis += 1
    return 0 if 0 in lengths else offset, as_axes(lengths, "the result"), tuple(steps)


def _one_for_each_axis(key: object, ndim: int) -> list[object]:
    items = list(key) if isinstance(key, tuple) else [key]
    ellipses = [position for position, item in enumerate(items) if item is Ellipsis]
    if len(ellipses) > 1:
        raise InvalidArgumentError("An index can hold only one `...`.")
    used = sum(item is not None for item in items) - len(ellipses)
    if used > ndim:
        raise OutOfBoundsError(f"{used} indices are too many for {ndim} axes.")
    position = ellipses[0] if ellipses else len(items)
    items[position : position + 1] = [slice(None)] * (ndim - used)
    return items


def permutation(axes: Axes, ndim: int) -> Axes:
    """Check that `axes` names each axis once, and count them all from the front."""
    order = tuple(axis + ndim if axis < 0 else axis for axis in axes)
    if sorted(order) != list(range(ndim)):
        raise InvalidArgumentError(f"{axes} must name each of the {ndim} axes once.")
    return order


def complete_shape(wanted: Axes, shape: Axes) -> Axes:
    """Work out a -1 in `wanted`, and check that it holds as many elements as `shape`."""
    size, result = math.prod(shape), wanted
    known = -math.prod(wanted)
    if wanted.count(-1) == 1 and known > 0:
        result = tuple(size // known if length == -1 else length for length in wanted)
    if math.prod(result) != size or any(length < 0 for length in result):
        raise ShapeMismatchError(
            f"Shape {shape} has {size} elements and cannot become {wanted}. "
            "Keep the size, and leave at most one length as -1."
        )
    return result
