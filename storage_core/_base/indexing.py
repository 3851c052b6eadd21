"""Turns what users write for indices, axes and shapes into layouts, by NumPy's rules."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

from storage_core._base.layout import MAX_AXES, Axes
from storage_core._base.sizes import as_integer
from storage_core.errors import InvalidArgumentError, OutOfBoundsError, ShapeMismatchError

_AN_INDEX = "An index other than a slice, None or ..."


def as_axes(values: Any, what: str) -> Axes:
    """Read one integer for each axis. A lone integer stands for a single axis."""
    if type(values) is tuple and len(values) <= MAX_AXES:
        for item in values:
            if type(item) is not int:
                break
        else:
            return values
    try:
        items = tuple(itertools.islice(values, MAX_AXES + 1))
    except TypeError:
        items = (values,)
    if len(items) > MAX_AXES:
        raise InvalidArgumentError(f"There can be at most {MAX_AXES} axes, and {what} has more.")
    return tuple([as_integer(item, f"Each item of {what}") for item in items])


def as_variadic_axes(values: tuple[int | Iterable[int], ...], what: str) -> Axes:
    """Read the arguments of both `f(2, 3)` and `f((2, 3))`."""
    return as_axes(values[0] if len(values) == 1 else values, what)


def clamp(key: slice, length: int) -> tuple[int, int, int]:
    """Return the first index that a slice selects, how many it selects, and its step."""
    if key.start is None and key.stop is None and key.step is None:
        return 0, length, 1
    try:
        start, stop, step = key.indices(length)
    except (TypeError, ValueError):
        raise InvalidArgumentError(
            f"A slice takes integers or None, and a step other than 0, not {key!r}."
        ) from None
    count = stop - start if step == 1 else -((start - stop) // step)
    return start, count if count > 0 else 0, step


def select(shape: Axes, strides: Axes, key: object) -> tuple[int, Axes, Axes]:
    """Apply a basic index, and return the offset, shape and strides of the result."""
    items = tuple(key) if isinstance(key, tuple) else (key,)
    offset, axis = 0, 0
    lengths: Axes = ()
    steps: Axes = ()
    for item in items:
        if item is None:
            lengths += (1,)
            steps += (0,)
        elif item is Ellipsis:
            skipped = len(shape) - _axes_used(items, len(shape))
            lengths += shape[axis : axis + skipped]
            steps += strides[axis : axis + skipped]
            axis += skipped
        else:
            if axis == len(shape):
                _axes_used(items, len(shape))
            length, stride = shape[axis], strides[axis]
            if type(item) is slice:
                start, count, step = clamp(item, length)
                offset += start * stride
                lengths += (count,)
                steps += (stride * step if count > 1 else stride,)
            else:
                index = item if type(item) is int else as_integer(item, _AN_INDEX)
                if not -length <= index < length:
                    raise OutOfBoundsError(
                        f"Index {index} is outside axis {axis} of shape {shape}."
                    )
                offset += (index + length if index < 0 else index) * stride
            axis += 1
    if axis < len(shape):
        lengths += shape[axis:]
        steps += strides[axis:]
    if len(lengths) > MAX_AXES:
        as_axes(lengths, "the result")
    return 0 if 0 in lengths else offset, lengths, steps


def _axes_used(items: tuple[object, ...], ndim: int) -> int:
    """Count the axes that an index names, and raise if it cannot be applied."""
    ellipses = sum([item is Ellipsis for item in items])
    if ellipses > 1:
        raise InvalidArgumentError("An index can hold only one `...`.")
    used = sum([item is not None for item in items]) - ellipses
    if used > ndim:
        raise OutOfBoundsError(f"{used} indices are too many for {ndim} axes.")
    return used


def permute(shape: Axes, strides: Axes, axes: Axes) -> tuple[Axes, Axes]:
    """Reorder a shape and its strides, checking that `axes` names each axis once."""
    ndim, unused = len(shape), [True] * len(shape)
    lengths: Axes = ()
    steps: Axes = ()
    for axis in axes:
        if not (-ndim <= axis < ndim and unused[axis]):
            break
        unused[axis] = False
        lengths += (shape[axis],)
        steps += (strides[axis],)
    if not len(lengths) == len(axes) == ndim:
        raise InvalidArgumentError(f"{axes} must name each of the {ndim} axes once.")
    return lengths, steps


def complete_shape(wanted: Axes, shape: Axes, size: int) -> Axes:
    """Work out a -1 in `wanted`, and check that it holds the `size` elements of `shape`."""
    known, negatives = 1, 0
    for length in wanted:
        if length < 0:
            negatives += 1
        else:
            known *= length
    if not negatives and known == size:
        return wanted
    if negatives == 1 and -1 in wanted and known and not size % known:
        return tuple([size // known if length == -1 else length for length in wanted])
    raise ShapeMismatchError(
        f"Shape {shape} has {size} elements and cannot become {wanted}. "
        "Keep the size, and leave at most one length as -1."
    )
