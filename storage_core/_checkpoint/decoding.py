"""Multiplies a part of a quantized weight by its scales in float32, and rounds once.

Where an element lies in the file tells its index in the whole weight, and so its scale. A slice
of a weight, or a slice of that, therefore needs no record of how it was cut.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from storage_core._base import dtypes, layout
from storage_core._base.dtypes import NDArray
from storage_core._checkpoint.formats.entries import Entry, Scaling
from storage_core._checkpoint.scales import EXPONENTS
from storage_core._copy.operations import copy
from storage_core._interop.external import wrap_array
from storage_core._memory.view import StridedView

# The float32 values and scales of this many elements stay in a core's cache.
_TILE_ELEMENTS = 2**17


class Walk(NamedTuple):
    """An axis of a part, whose element n has the scale `(first + n * step) // block`."""

    first: int
    step: int
    block: int

    def cells(self, start: int, count: int) -> NDArray:
        return (self.first + np.arange(start, start + count) * self.step) // self.block


def decode(part: Entry, codes: StridedView, target: StridedView) -> None:
    """Fill `target` from the `codes` that were read for `part`. All three have one shape.

    The views are on the host. Each axis of the part runs forwards along one axis of the weight.
    """
    assert part.scaling is not None
    grid, walks = _scales_of(part, part.scaling)
    _multiply(codes if part.shape else codes.at(0, (), ()), grid, walks, target)


def _scales_of(part: Entry, scaling: Scaling) -> tuple[NDArray, list[Walk]]:
    """Read the box of the grid that a part touches, as float32 with an axis for each of its own."""
    index, offset = {}, part.start - scaling.start
    for axis in scaling.axes:
        index[axis], offset = divmod(offset, axis.stride)
    walks, shape, steps = [], [], []
    for length, stride in zip(part.shape, part.strides or (), strict=True):
        axis = next(axis for axis in scaling.axes if axis.stride <= stride)
        walks.append(walk := Walk(index[axis] % axis.block, stride // axis.stride, axis.block))
        shape.append(int(walk.cells(length - 1, 1)[0]) + 1)
        steps.append(axis.grid_stride)
    first = sum([place // axis.block * axis.grid_stride for axis, place in index.items()])

    grid = scaling.grid
    assert grid.dtype is not None
    dtype = dtypes.resolve(EXPONENTS) if grid.dtype == "uint8" else grid.dtype
    stored = np.empty(layout.extent(tuple(shape), tuple(steps))[1], dtype)
    grid.source.read_into([stored.view(np.uint8).data], grid.start + first * dtype.itemsize)
    for fix in grid.fixes:
        fix(stored)
    box = np.ndarray(shape, dtype, stored, 0, [step * dtype.itemsize for step in steps])
    with np.errstate(all="ignore"):
        return box.astype(np.float32, order="C"), walks


def _multiply(codes: StridedView, grid: NDArray, walks: list[Walk], target: StridedView) -> None:
    for index, lengths in layout.pieces(codes.shape, _TILE_ELEMENTS):
        cells = [walk.cells(*span) for walk, *span in zip(walks, index, lengths, strict=True)]
        scales = grid[tuple(slice(each[0], each[-1] + 1) for each in cells)]
        for axis in reversed(range(len(cells))):
            if scales.shape[axis] > 1:
                scales = scales.take(cells[axis] - cells[axis][0], axis)
        values = np.empty(lengths, np.float32)
        view = wrap_array(values)[0]
        copy(view, codes.piece(index, lengths, codes.strides))
        with np.errstate(all="ignore"):
            values *= scales
        copy(target.piece(index, lengths, target.strides), view)
