"""The axes of a copy between two strided views, in bytes and in the order that memory likes."""

import math
from collections.abc import Iterator
from typing import NamedTuple


class Axis(NamedTuple):
    length: int
    target: int
    source: int


class Geometry(NamedTuple):
    """Runs of bytes that are unbroken on both ends, and the axes along which they lie.

    `target` and `source` lead from the first element of each view to its first run. The target's
    strides are positive and ascending.
    """

    target: int
    source: int
    run: int
    axes: tuple[Axis, ...]

    @property
    def runs(self) -> int:
        return math.prod(axis.length for axis in self.axes)

    def in_words(self, width: int) -> "Geometry":
        """Cut each run into words of a width that divides it."""
        if width == self.run:
            return self
        return self._replace(run=width, axes=(Axis(self.run // width, width, width), *self.axes))

    def pieces(self, most: int) -> Iterator["Geometry"]:
        """Split into parts of at most `most` runs, by halving the longest axis."""
        if self.runs <= most:
            yield self._replace(axes=tuple(axis for axis in self.axes if axis.length > 1))
            return
        position = self.axes.index(max(self.axes))
        before, axis, after = self.axes[:position], self.axes[position], self.axes[position + 1 :]
        half = axis.length // 2
        for start, length in ((0, half), (half, axis.length - half)):
            yield from Geometry(
                self.target + start * axis.target,
                self.source + start * axis.source,
                self.run,
                (*before, axis._replace(length=length), *after),
            ).pieces(most)


def geometry_of(
    itemsize: int, shape: tuple[int, ...], strides: tuple[int, ...], source_strides: tuple[int, ...]
) -> Geometry:
    """Describe a copy whose strides count elements. The order of its elements is free."""
    target = source = 0
    axes = []
    for length, stride, source_stride in zip(shape, strides, source_strides, strict=True):
        axis = Axis(length, stride * itemsize, source_stride * itemsize)
        if stride < 0:
            target += (length - 1) * axis.target
            source += (length - 1) * axis.source
            axis = Axis(length, -axis.target, -axis.source)
        axes.append(axis)

    merged = [Axis(itemsize, 1, 1)]
    for axis in sorted(axes, key=lambda axis: axis.target):
        inner = merged[-1]
        if (axis.target, axis.source) == (inner.length * inner.target, inner.length * inner.source):
            merged[-1] = inner._replace(length=inner.length * axis.length)
        else:
            merged.append(axis)
    return Geometry(target, source, merged[0].length, tuple(merged[1:]))
