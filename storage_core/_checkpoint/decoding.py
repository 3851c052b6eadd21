"""Turns the codes of a quantized weight into values: in float32, and then rounded once.

The cpu backend's kernels write straight into a packed target. All else goes through small tiles.

Where an element lies in the file tells its index in the whole weight, and so its scale. A slice
of a weight, or a slice of that, therefore needs no record of how it was cut.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from storage_core._base import dtypes, layout
from storage_core._base.dtypes import NDArray
from storage_core._base.layout import Axes
from storage_core._checkpoint.formats.entries import Encoding, Entry, Scaling, moved, stored_shape
from storage_core._checkpoint.scales import EXPONENTS
from storage_core._copy.operations import copy
from storage_core._copy.streaming import memory_to_fill
from storage_core._interop.external import wrap_array
from storage_core._memory.view import BYTE, StridedView
from storage_core._placement.devices import host_context
from storage_core.backend import Decode

# The float32 values and scales of this many elements stay in a core's cache.
_TILE_ELEMENTS = 2**17
_MOST_SCALES = 2**17

_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_E2M1 = np.concatenate([_MAGNITUDES, -_MAGNITUDES])
_PAIRS = np.stack([np.tile(_E2M1, 16), np.repeat(_E2M1, 16)], axis=1)
"""The two values of each byte of FP4."""


class Walk(NamedTuple):
    """An axis of a part, whose element n has the scale `(first + n * step) // block`."""

    first: int
    step: int
    block: int

    def cells(self, count: int) -> NDArray:
        return (self.first + np.arange(count) * self.step) // self.block


def require_decoder(encoding: Encoding) -> None:
    """Raise unless a kernel or a package can decode these blocks."""
    assert encoding.decoder is not None
    values, block = np.empty(encoding.elements, np.float32), np.zeros(encoding.nbytes, np.uint8)
    if not _run_kernel("decode_blocks", wrap_array(values)[0], block, encoding.name):
        encoding.decoder()


def decode(part: Entry, codes: StridedView, target: StridedView) -> None:
    """Fill `target` from the `codes` that were read for `part`. The views are on the host.

    They have the same axes, but along the last one the codes of an encoding are bytes. If the part
    is scaled, it has the target's shape, and each axis runs forwards along one of the weight's.
    """
    if part.scaling is not None:
        _decode_scaled(part, codes, target)
        return
    encoding, array = part.encoding, codes.unowned_array(BYTE)
    assert encoding is not None
    assert encoding.decoder is not None
    if codes.is_contiguous and _run_kernel("decode_blocks", target, array, encoding.name):
        return
    for index, lengths in layout.pieces(target.shape, _TILE_ELEMENTS):
        blocks = np.ravel(array[_key(index[:-1], lengths[:-1])])
        tile, values = target.piece(index, lengths, target.strides), _floats(lengths)
        if not _run_kernel("decode_blocks", tile, blocks, encoding.name):
            if not _run_kernel("decode_blocks", values, blocks, encoding.name):
                values = wrap_array(encoding.decoder()(blocks))[0]
            copy(tile, values)


def box_of_scales(part: Entry, scaling: Scaling) -> Entry:
    """Describe the scales between those of the lowest and the highest index of any slice."""
    low, high = layout.extent(part.shape, part.strides or layout.c_strides(part.shape))
    first, last = (_index(part, scaling, offset) for offset in (low, high - 1))
    spans = zip(first, last, scaling.axes, strict=True)
    shape = [end // axis.block - begin // axis.block + 1 for begin, end, axis in spans]
    return _box(scaling, first, tuple(shape), tuple(axis.grid_stride for axis in scaling.axes))


def _run_kernel(name: str, target: StridedView, codes: NDArray, *arguments: object) -> bool:
    """Say whether the cpu backend has decoded contiguous codes into `target`."""
    host = host_context()
    kernels = host.capabilities[Decode]
    if kernels is None or not target.is_contiguous:
        return False
    [memory], source = memory_to_fill([target]), codes.reshape(-1).view(np.uint8).data
    dtype = dtypes.name_of(target.dtype)
    return host.call(getattr(kernels, name), memory, dtype, source, *arguments) is None


def _decode_scaled(part: Entry, codes: StridedView, target: StridedView) -> None:
    scaling, strides = part.scaling, part.strides or ()
    assert scaling is not None
    box, walks = _scales_of(part, scaling)
    count = layout.extent(box.shape, box.strides or ())[1]
    rows = math.prod(part.shape[:-1])
    is_in_pairs = strides[-1] == 1 and not scaling.is_odd and part.shape[-1] % 2 == 0
    suits_kernel = is_in_pairs if part.encoding else walks[-1].step == 1 or box.shape[-1] == 1
    has_few_scales = max(count, rows * box.shape[-1]) <= _MOST_SCALES
    is_small = max(target.size, codes.size) <= _TILE_ELEMENTS
    is_straight = suits_kernel and codes.is_contiguous and target.is_contiguous
    has_kernels = host_context().capabilities[Decode] is not None
    if has_few_scales and (is_small or (is_straight and has_kernels)):
        grid = _by_rows(_read_scales(part, scaling, box), walks, part.shape)
        array = np.ascontiguousarray(codes.unowned_array(codes.dtype))
        last = walks[-1] if box.shape[-1] > 1 else Walk(0, 1, part.shape[-1])
        encoding = "float4_e2m1fn" if part.encoding else dtypes.name_of(codes.dtype)
        placement = (rows, part.shape[-1]), (1, last.block), (0, last.first)
        arguments = array, encoding, grid.reshape(-1).view(np.uint8).data, *placement
        if suits_kernel and _run_kernel("decode_scaled", target, *arguments):
            return
        if is_small:
            values = _floats(part.shape)
            if not (suits_kernel and _run_kernel("decode_scaled", values, *arguments)):
                _multiply(part, array, grid, last, values)
            copy(target, values)
            return
    for half in _halves(part, codes, target):
        _decode_scaled(*half)


def _halves(
    part: Entry, codes: StridedView, target: StridedView
) -> Iterator[tuple[Entry, StridedView, StridedView]]:
    """Cut a part along its outermost axis that can be cut, and between bytes if that may be."""
    axis = next(axis for axis, length in enumerate(part.shape) if length > 1)
    strides, length = part.strides or (), part.shape[axis]
    middle = length // 4 * 2 or 1
    for first, count in ((0, middle), (middle, length - middle)):
        shape = (*part.shape[:axis], count, *part.shape[axis + 1 :])
        half = moved(part, first * strides[axis])._replace(shape=shape)
        along_bytes = part.encoding is not None and axis == len(shape) - 1
        skipped = half.start - part.start if along_bytes else first * codes.strides[axis]
        yield (
            half,
            codes.at(skipped, stored_shape(half), codes.strides),
            target.at(first * target.strides[axis], shape, target.strides),
        )


def _multiply(part: Entry, codes: NDArray, grid: NDArray, last: Walk, out: StridedView) -> None:
    values = out.unowned_array(out.dtype)
    if part.encoding is None:
        copy(out, wrap_array(codes)[0])
    else:
        assert part.scaling is not None
        assert part.strides is not None
        every = _PAIRS.take(codes, axis=0).reshape(*codes.shape[:-1], -1)
        values[...] = every[..., int(part.scaling.is_odd) :: part.strides[-1]][
            ..., : part.shape[-1]
        ]
    with np.errstate(all="ignore"):
        values *= grid.take(last.cells(part.shape[-1]), -1) if grid.shape[-1] > 1 else grid


def _index(part: Entry, scaling: Scaling, offset: int = 0) -> list[int]:
    """Return the index in the whole weight of the element `offset` after the part's first."""
    assert part.scaling is not None
    offset += (part.start - scaling.start) * (2 if part.encoding else 1) + part.scaling.is_odd
    index = []
    for axis in scaling.axes:
        place, offset = divmod(offset, axis.stride)
        index.append(place)
    return index


def _box(scaling: Scaling, index: list[int], shape: Axes, strides: Axes) -> Entry:
    places = zip(index, scaling.axes, strict=True)
    first = sum([place // axis.block * axis.grid_stride for place, axis in places])
    return moved(scaling.grid, first)._replace(shape=shape, strides=strides)


def _scales_of(part: Entry, scaling: Scaling) -> tuple[Entry, list[Walk]]:
    """Describe the box of the grid that a part touches, with an axis for each of its own."""
    index = _index(part, scaling)
    places = list(zip(index, scaling.axes, strict=True))
    walks, shape, steps = [], [], []
    for length, stride in zip(part.shape, part.strides or (), strict=True):
        walk, step = Walk(0, 1, 1), 0
        if length > 1:
            place, axis = next(p for p in places if p[1].stride <= stride)
            walk, step = (
                Walk(place % axis.block, stride // axis.stride, axis.block),
                axis.grid_stride,
            )
        walks.append(walk)
        shape.append((walk.first + (length - 1) * walk.step) // walk.block + 1)
        steps.append(step)
    return _box(scaling, index, tuple(shape), tuple(steps)), walks


def _read_scales(part: Entry, scaling: Scaling, box: Entry) -> NDArray:
    """Return a box of scales as float32, with their own scale applied if they have one."""
    assert box.dtype is not None
    assert box.strides is not None
    dtype = dtypes.resolve(EXPONENTS) if box.dtype == "uint8" else box.dtype
    stored = np.empty(layout.extent(box.shape, box.strides)[1], dtype)
    box.source.read_into([stored.view(np.uint8).data], box.start)
    for fix in box.fixes:
        fix(stored)
    grid = np.empty(box.shape, np.float32)
    copy(wrap_array(grid)[0], wrap_array(stored)[0].at(0, box.shape, box.strides))
    if (second := scaling.second) is not None:
        apply = np.divide if second.divides else np.multiply
        with np.errstate(all="ignore"):
            apply(grid, _read_scales(part, second, _scales_of(part, second)[0]), out=grid)
    return grid


def _by_rows(grid: NDArray, walks: list[Walk], shape: Axes) -> NDArray:
    """Give each row of a part a row of scales."""
    for axis, walk in enumerate(walks[:-1]):
        if (walk.step, walk.block) != (1, 1):
            grid = grid.take(walk.cells(shape[axis]), axis)
    return grid


def _floats(shape: Axes) -> StridedView:
    return wrap_array(np.empty(shape, np.float32))[0]


def _key(index: Axes, lengths: Axes) -> tuple[slice, ...]:
    return tuple(slice(first, first + n) for first, n in zip(index, lengths, strict=True))
