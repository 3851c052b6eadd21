"""Arithmetic on shapes and strides, in Python integers. Strides and offsets count elements."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import TypeAlias

from storage_core.errors import ShapeMismatchError

Axes: TypeAlias = tuple[int, ...]

MAX_AXES = 64


def c_strides(shape: Axes) -> Axes:
    """Return the strides of packed elements in C order."""
    axis = len(shape)
    strides: Axes = (1,) if axis else ()
    while axis > 1:
        axis -= 1
        strides = (strides[0] * (shape[axis] or 1),) + strides  # noqa: RUF005 (quicker)
    return strides


def extent(shape: Axes, strides: Axes) -> tuple[int, int]:
    """Return the half-open range that holds every element, relative to the first."""
    if 0 in shape:
        return 0, 0
    low, high = 0, 1
    for length, stride in zip(shape, strides, strict=True):
        if stride < 0:
            low += (length - 1) * stride
        else:
            high += (length - 1) * stride
    return low, high


def widest_gap(shape: Axes, strides: Axes) -> int:
    """Return the most that a step skips past the smaller axes. With 0, the extent has no gap."""
    span, widest = 1, 0
    for step, length in sorted(zip(map(abs, strides), shape, strict=True)):
        if length > 1:
            widest = max(widest, step - span)
            span += step * (length - 1)
    return widest


def simplify(shape: Axes, strides: Axes) -> tuple[Axes, Axes]:
    """Describe the same elements in the same order with as few axes as possible."""
    lengths: list[int] = []
    steps: list[int] = []
    for length, stride in zip(shape, strides, strict=True):
        if length == 1:
            continue
        if steps and steps[-1] == length * stride:
            lengths[-1] *= length
            steps[-1] = stride
        else:
            lengths.append(length)
            steps.append(stride)
    return tuple(lengths), tuple(steps)


@functools.lru_cache(256)
def simplify_pair(shape: Axes, strides: Axes, others: Axes) -> tuple[Axes, int, Axes, int, Axes]:
    """Describe a copy with as few axes as possible, which step forwards through the target.

    Given the strides of the target and the source, this returns the new shape, and then for each
    of the two the offset of its new first element and its new strides.
    """
    offset = other_offset = 0
    axes = []
    for axis in range(len(shape)):
        length, stride, other = shape[axis], strides[axis], others[axis]
        if length > 1:
            if stride < 0:
                offset += (length - 1) * stride
                other_offset += (length - 1) * other
                stride, other = -stride, -other
            axes.append((stride, other, length))
    axes.sort(reverse=True)
    lengths: list[int] = []
    steps: list[int] = []
    other_steps: list[int] = []
    for stride, other, length in axes:
        if lengths and steps[-1] == length * stride and other_steps[-1] == length * other:
            lengths[-1] *= length
            steps[-1], other_steps[-1] = stride, other
        else:
            lengths.append(length)
            steps.append(stride)
            other_steps.append(other)
    return tuple(lengths), offset, tuple(steps), other_offset, tuple(other_steps)


def reshaped_strides(shape: Axes, strides: Axes, new_shape: Axes) -> Axes | None:
    """Return the strides that show non-contiguous elements in `new_shape`, or None if none do."""
    runs = list(zip(*simplify(shape, strides), strict=True))
    result, left, step = [], 1, 1
    for length in reversed(new_shape):
        if left == 1 and length > 1:
            left, step = runs.pop()
        if left % length:
            return None
        result.append(step)
        left, step = left // length, step * length
    return tuple(reversed(result))


def reinterpreted(shape: Axes, strides: Axes, itemsize: int, new_size: int) -> tuple[Axes, Axes]:
    """Return the shape and strides that show the same bytes as items of `new_size`."""
    if new_size == itemsize:
        return shape, strides
    if shape and (strides[-1] == 1 or shape[-1] == 1 or 0 in shape):
        outer = zip(shape[:-1], strides, strict=False)
        steps = [stride * itemsize if n > 1 and 0 not in shape else 0 for n, stride in outer]
        if not any(nbytes % new_size for nbytes in (*steps, shape[-1] * itemsize)):
            lengths = (*shape[:-1], shape[-1] * itemsize // new_size)
            return lengths, (*[step // new_size for step in steps], 1)
        reason = f"the bytes of the last axis, and of every stride, must divide by {new_size}"
    else:
        reason = "it needs a last axis that is contiguous"
    raise ShapeMismatchError(
        f"Shape {shape} with strides {strides} cannot change from items of {itemsize} bytes to "
        f"items of {new_size}: {reason}."
    )


def pieces(shape: Axes, most: int) -> Iterator[tuple[Axes, Axes]]:
    """Cut a shape into consecutive blocks of at most `most` elements: (first index, shape)."""
    if math.prod(shape) <= most:
        yield (0,) * len(shape), shape
        return
    rows = most // math.prod(shape[1:])
    for row in range(0, shape[0], rows or 1):
        for index, inner in pieces(shape[1:], most):
            yield (row, *index), (min(rows or 1, shape[0] - row), *inner)
