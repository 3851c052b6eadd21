"""Arithmetic on shapes and strides, in Python integers. Strides and offsets count elements."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TypeAlias

Axes: TypeAlias = tuple[int, ...]

MAX_AXES = 64


def c_strides(shape: Axes) -> Axes:
    """Return the strides of packed elements in C order."""
    strides, step = [], 1
    for length in reversed(shape):
        strides.append(step)
        step *= max(length, 1)
    return tuple(reversed(strides))


def is_contiguous(shape: Axes, strides: Axes) -> bool:
    if strides == (1,):
        return True
    return 0 in shape or simplify(shape, strides)[1] in ((), (1,))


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


def reshaped_strides(shape: Axes, strides: Axes, new_shape: Axes) -> Axes | None:
    """Return the strides that show the same elements in `new_shape`, or None if none do."""
    if is_contiguous(shape, strides):
        return c_strides(new_shape)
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


def pieces(shape: Axes, strides: Axes, most: int) -> Iterator[tuple[int, Axes, Axes]]:
    """Cut a layout into consecutive parts of at most `most` elements: (offset, shape, strides)."""
    if math.prod(shape) <= most:
        yield 0, shape, strides
        return
    rows = most // math.prod(shape[1:])
    for row in range(0, shape[0], rows or 1):
        if rows:
            yield row * strides[0], (min(rows, shape[0] - row), *shape[1:]), strides
        else:
            for offset, *inner in pieces(shape[1:], strides[1:], most):
                yield row * strides[0] + offset, inner[0], inner[1]
