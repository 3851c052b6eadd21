"""Finds the strided copies that OpenCL's own rectangular copy can do, with no kernel."""

import functools
from typing import NamedTuple

from storage_core_gpu.geometry import Axis, geometry_of

# A driver copies row by row, and PoCL on one thread. Beyond these a kernel is faster.
_FEW_ROWS = 1024
_FEW_BYTES = 1 << 20


class Rectangle(NamedTuple):
    """The arguments of a rectangular copy, and the bytes from each first element to its corner."""

    is_small: bool
    offset: int
    source_offset: int
    region: tuple[int, int, int]
    pitches: tuple[int, int]
    source_pitches: tuple[int, int]


@functools.lru_cache(1024)
def rectangle_of(
    itemsize: int, shape: tuple[int, ...], strides: tuple[int, ...], source_strides: tuple[int, ...]
) -> Rectangle | None:
    geometry = geometry_of(itemsize, shape, strides, source_strides)
    if len(geometry.axes) > 2:
        return None
    width, axes = geometry.run, list(geometry.axes)
    while len(axes) < 2:
        inner = axes[-1] if axes else Axis(width, 1, 1)
        axes.append(Axis(1, inner.length * inner.target, inner.length * inner.source))
    rows, slices = axes
    pitches = (rows.target, slices.target), (rows.source, slices.source)
    for row, slice_ in pitches:
        if row < width or slice_ < row * rows.length or slice_ % row:
            return None
    is_small = geometry.runs <= _FEW_ROWS and geometry.runs * width <= _FEW_BYTES
    region = width, rows.length, slices.length
    return Rectangle(is_small, geometry.target, geometry.source, region, *pitches)
