"""Copies elements with strides on both ends, in pieces that one dispatch can bind."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import wgpu

from storage_core_wgpu import ranges
from storage_core_wgpu.gpu import MOST_INVOCATIONS, WORD, Gpu, Range, align_up

# These mirror strided.wgsl. A piece has under 2**24 elements, so its axes fit in the Job.
_JOB = struct.Struct("<6IiI")
_AXIS = struct.Struct("<IIi4x")
_VECTOR = 4 * WORD
_ELEMENTS_SLOT = 4 * WORD
_VECTORS_SLOT = 4 * _VECTOR


class Elements(NamedTuple):
    """One end of a copy: the byte of its first element, and the bytes of a step on each axis."""

    buffer: wgpu.GPUBuffer
    offset: int
    steps: tuple[int, ...]

    @classmethod
    def of(
        cls, buffer: wgpu.GPUBuffer, offset: int, strides: Sequence[int], itemsize: int
    ) -> Elements:
        return cls(buffer, offset, tuple(stride * itemsize for stride in strides))

    def advanced(self, axis: int, count: int) -> Elements:
        return self._replace(offset=self.offset + count * self.steps[axis])

    def reaches(self, shape: Sequence[int]) -> list[int]:
        """Return how far each axis leads from the first element."""
        return [(length - 1) * step for length, step in zip(shape, self.steps, strict=True)]

    def extent(self, shape: Sequence[int], itemsize: int) -> Range:
        reaches = self.reaches(shape)
        lowest = self.offset + sum(reach for reach in reaches if reach < 0)
        return Range(self.buffer, lowest, sum(map(abs, reaches)) + itemsize)


class _Axis(NamedTuple):
    length: int
    step: int
    source_step: int


class _Rows(NamedTuple):
    """A piece as the shader sees it: runs of `nbytes` in the target, and the axes between them."""

    target: Range
    source: Range
    source_start: int
    nbytes: int
    axes: list[_Axis]

    def alignment(self, *others: int) -> int:
        """Return the largest divisor of `others` on which every row of the target begins."""
        return math.gcd(self.target.start, *(axis.step for axis in self.axes), *others)


def packed_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def copy(
    gpu: Gpu, target: Elements, source: Elements, shape: tuple[int, ...], itemsize: int
) -> None:
    """Copy between elements that do not overlap, and change no other byte."""
    for to, origin, part in _pieces(target, source, shape, itemsize, gpu.largest_range):
        if to.buffer is origin.buffer:
            # Packing them first copies just the elements, where `dispatch` would copy their extent.
            scratch = gpu.create_buffer(math.prod(part) * itemsize)
            packed = Elements.of(scratch, 0, packed_strides(part), itemsize)
            _copy_piece(gpu, packed, origin, part, itemsize)
            _copy_piece(gpu, to, packed, part, itemsize)
        else:
            _copy_piece(gpu, to, origin, part, itemsize)


def _pieces(
    target: Elements, source: Elements, shape: tuple[int, ...], itemsize: int, largest: int
) -> Iterator[tuple[Elements, Elements, tuple[int, ...]]]:
    """Halve the axis that reaches farthest, until a piece is a chunk and both ends can be bound."""
    if source.extent(shape, itemsize).nbytes > largest:
        reaches = source.reaches(shape)
    elif target.extent(shape, itemsize).nbytes > largest or math.prod(shape) > min(
        ranges.CHUNK // itemsize, MOST_INVOCATIONS
    ):
        reaches = target.reaches(shape)
    else:
        yield target, source, shape
        return
    axis = max(range(len(shape)), key=lambda axis: abs(reaches[axis]))
    half = shape[axis] // 2
    for first, length in ((0, half), (half, shape[axis] - half)):
        part = (*shape[:axis], length, *shape[axis + 1 :])
        ends = target.advanced(axis, first), source.advanced(axis, first)
        yield from _pieces(*ends, part, itemsize, largest)


def _copy_piece(
    gpu: Gpu, target: Elements, source: Elements, shape: tuple[int, ...], itemsize: int
) -> None:
    to, origin = target.extent(shape, itemsize), source.extent(shape, itemsize)
    source_start = origin.start + source.offset - origin.offset

    # Walk the target upwards, so that neighbouring invocations write neighbouring words.
    axes = []
    for length, step, source_step in zip(shape, target.steps, source.steps, strict=True):
        if length > 1 and step > 0:
            axes.append(_Axis(length, step, source_step))
        elif length > 1:
            axes.append(_Axis(length, -step, -source_step))
            source_start += (length - 1) * source_step
    axes.sort(key=lambda axis: axis.step)

    row = axes.pop(0) if axes and axes[0].step == itemsize else _Axis(1, itemsize, itemsize)
    rows = _Rows(to, origin, source_start, row.length * itemsize, axes)
    if row.source_step == itemsize:
        _copy_contiguous(gpu, rows)
    else:
        _copy_elements(gpu, rows, itemsize, row.source_step)


def _copy_contiguous(gpu: Gpu, rows: _Rows) -> None:
    """Copy rows that have no gaps on either end, in the widest units that alignment allows."""
    bound = rows.source.part(0, align_up(rows.source.end, _VECTOR) - rows.source.offset)
    if rows.nbytes >= _VECTORS_SLOT and bound.end <= bound.buffer.size:
        slots = math.ceil(rows.nbytes // _VECTOR * _VECTOR / _VECTORS_SLOT)
        _dispatch(gpu, "strided.vectors", rows._replace(source=bound), slots)
        if rows.alignment(_VECTOR, rows.nbytes) == _VECTOR:
            return
        # What is left lies within a vector's length of either end of a row.
        distance = rows.nbytes - _VECTOR
        rows = rows._replace(nbytes=_VECTOR, axes=[_Axis(2, distance, distance), *rows.axes])
    source_steps = (axis.source_step for axis in rows.axes)
    unit = rows.alignment(WORD, rows.nbytes, rows.source_start, *source_steps)
    _copy_elements(gpu, rows, unit, unit)


def _copy_elements(gpu: Gpu, rows: _Rows, itemsize: int, source_step: int) -> None:
    # A row may begin this far into a word, which counts towards its first slot.
    lead = WORD - rows.alignment(WORD)
    slots = math.ceil((lead + rows.nbytes) / _ELEMENTS_SLOT)
    _dispatch(gpu, "strided.elements", rows, slots, itemsize, source_step)


def _dispatch(
    gpu: Gpu, shader: str, rows: _Rows, slots: int, itemsize: int = 1, source_step: int = 1
) -> None:
    invocations = slots * math.prod(axis.length for axis in rows.axes)
    job = _JOB.pack(
        *(invocations, rows.target.start, rows.source_start, rows.nbytes, slots),
        *(itemsize.bit_length() - 1, source_step, len(rows.axes)),
    )
    job += b"".join(_AXIS.pack(*axis) for axis in rows.axes)
    gpu.dispatch(shader, invocations, job, rows.target, rows.source)
