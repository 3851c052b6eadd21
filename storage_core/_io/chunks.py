"""Plans the reads of a load: large tensors are cut into parts, and small neighbours are joined.

Each chunk fits one staging buffer, with everything that is made from it on the host.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from storage_core._base import layout
from storage_core._base.layout import Axes
from storage_core._base.sizes import ALIGNMENT, aligned
from storage_core._io.formats.entries import Entry
from storage_core._io.sources.base import Source
from storage_core._memory.staging import CHUNK_BYTES
from storage_core._memory.view import StridedView
from storage_core._runtime.context import DeviceContext

Job: TypeAlias = tuple[Entry, StridedView]
"""Elements in a file, and the view of the same shape that they go to."""

# One system call reads a chunk, and takes a limited number of buffers: a part and a gap for each.
_MOST_PARTS = 256
_MOST_RUNS = 2**14
# The gguf package makes several temporary arrays, which are fastest if they fit the cache.
_MOST_DECODED = 2**18


class Runs(NamedTuple):
    """How to read a part that has gaps: `nbytes` at each of `offsets`, one after the other.

    Attributes:
        shape: That of the part, in elements or, if it is encoded, in blocks.
        strides: Where those lie in what was read.
    """

    offsets: list[int]
    nbytes: int
    shape: Axes
    strides: Axes


Part: TypeAlias = tuple[Entry, int, int, StridedView, Runs | None]
"""Of this tensor, from this byte on, this many packed bytes go to this view."""


@dataclass(slots=True)
class Chunk:
    """Parts of one source that end at byte `end`, for one device.

    Attributes:
        room: The staging memory that they need. With none, all go straight to their targets.
    """

    source: Source
    context: DeviceContext
    end: int
    room: int = 0
    nbytes: int = 0
    parts: list[Part] = field(default_factory=list)


def plan(jobs: list[Job]) -> list[list[Chunk]]:
    """Return lists of chunks. Threads may share the lists, but each is to be read in order."""
    by_source: dict[Source, list[Job]] = {}
    for job in jobs:
        by_source.setdefault(job[0].source, []).append(job)
    tasks = []
    for source, its_jobs in by_source.items():
        its_jobs.sort(key=lambda job: job[0].start)
        chunks = _join(source, its_jobs)
        tasks += [chunks] if source.is_sequential else [[chunk] for chunk in chunks]
    return tasks


def small_gap(source: Source) -> int:
    """Return how many unwanted bytes are always read to save a request."""
    return source.request_bytes // 16


def _join(source: Source, jobs: list[Job]) -> list[Chunk]:
    chunks: list[Chunk] = []
    gap, last = small_gap(source), None
    for entry, target in jobs:
        context = target.allocation.context
        for part, room in _parts(entry, target, context):
            _, start, nbytes, _, runs = part
            if (
                last is None
                or runs is not None
                or not 0 <= start - last.end <= gap
                or last.context is not context
                or last.room + room > CHUNK_BYTES
                or last.nbytes + nbytes > CHUNK_BYTES
                or len(last.parts) == _MOST_PARTS
            ):
                chunks.append(last := Chunk(source, context, start))
            last.parts.append(part)
            last.end = start + nbytes
            last.nbytes += nbytes
            last.room += room
            if runs is not None:
                last = None
    return chunks


def is_direct(entry: Entry, target: StridedView) -> bool:
    """Say whether packed bytes from the file can be read straight into the target."""
    is_plain = target.dtype is entry.dtype and not entry.fixes
    return is_plain and target.is_contiguous and target.allocation.context.is_host


def _parts(
    entry: Entry, target: StridedView, context: DeviceContext
) -> Iterator[tuple[Part, int]] | tuple[tuple[Part, int]]:
    """Return the parts of a tensor, each with the staging memory that it needs."""
    nbytes = entry.nbytes
    if entry.strides is None and nbytes <= CHUNK_BYTES and is_direct(entry, target):
        return (((entry, entry.start, nbytes, target, None), 0),)
    return _cut(entry, target, context)


def _cut(entry: Entry, target: StridedView, context: DeviceContext) -> Iterator[tuple[Part, int]]:
    """Cut a tensor in the order of the file. A unit is an element, or a block of encoded ones."""
    shape, steps = entry.shape, target.strides
    strides = entry.strides or layout.c_strides(shape)
    inner: tuple[Axes, Axes] = (), ()
    if entry.encoding is None:
        assert entry.dtype is not None
        unit, elements = entry.dtype.itemsize, 1
    else:
        unit, elements = entry.encoding.nbytes, entry.encoding.elements
        inner = (elements,), steps[-1:]
        shape, steps = (*shape[:-1], shape[-1] // elements), (*steps[:-1], steps[-1] * elements)
        strides = (*(stride // elements for stride in strides[:-1]), 1)
    shape, first, strides, target_first, steps = layout.simplify_pair(shape, strides, steps)

    is_packed = strides in ((), (1,))
    is_ready = is_packed and target.dtype is entry.dtype and target.is_contiguous
    # For a device, the host first makes a packed copy in the target's dtype.
    ready = (
        0 if context.is_host or (is_ready and steps in ((), (1,))) else elements * target.itemsize
    )
    most = (CHUNK_BYTES - 2 * ALIGNMENT) // (unit + ready) // ALIGNMENT * ALIGNMENT
    if entry.encoding is not None:
        most = min(most, _MOST_DECODED // elements)
    # Rows that a slice skips are not read. Between columns, it is faster to read through a gap.
    gap = small_gap(entry.source) if entry.skips_rows else entry.source.request_bytes
    separate = _separate_axes(shape, strides, gap // unit)
    block = _block(shape, strides, separate, most)

    for index in itertools.product(*map(range, [0] * len(shape), shape, block)):
        lengths = tuple(min(b, n - i) for b, n, i in zip(block, shape, index, strict=True))
        start = entry.start + (first + _dot(index, strides)) * unit
        view = target.at(target_first + _dot(index, steps), lengths + inner[0], steps + inner[1])
        nbytes = math.prod(lengths) * unit
        if is_packed:
            runs, arrived = None, 0 if is_direct(entry, view) else nbytes
        else:
            runs = _runs(lengths, strides, separate, unit)
            arrived = len(runs.offsets) * runs.nbytes
        room = aligned(arrived) + aligned(math.prod(lengths) * ready)
        yield (entry, start, nbytes, view, runs), room


def _separate_axes(shape: Axes, strides: Axes, gap: int) -> int:
    """Count the outer axes, each step along which passes a gap so wide that it takes a new read."""
    span = 1
    for axis in reversed(range(len(shape))):
        if strides[axis] - span > gap:
            return axis + 1
        span += strides[axis] * (shape[axis] - 1)
    return 0


def _block(shape: Axes, strides: Axes, separate: int, most: int) -> list[int]:
    """Return the shape of a part, which has at most `most` units and reads no more than that."""
    block = [1] * len(shape)
    count = read = runs = 1
    for axis in reversed(range(len(shape))):
        length = min(shape[axis], most // count)
        if axis < separate:
            length = min(length, most // read, _MOST_RUNS // runs)
            read, runs = read * length, runs * length
        elif strides[axis]:
            length = min(length, (most - read) // strides[axis] + 1)
            read += (length - 1) * strides[axis]
        block[axis], count = length, count * length
        if length < shape[axis]:
            break
    return block


def _runs(shape: Axes, strides: Axes, separate: int, unit: int) -> Runs:
    span = layout.extent(shape[separate:], strides[separate:])[1]
    offsets = [0]
    for length, stride in zip(shape[:separate], strides, strict=False):
        offsets = [offset + n * stride * unit for offset in offsets for n in range(length)]
    outer = tuple(span * stride for stride in layout.c_strides(shape[:separate]))
    return Runs(offsets, span * unit, shape, outer + strides[separate:])


def _dot(index: Axes, strides: Axes) -> int:
    return sum([place * stride for place, stride in zip(index, strides, strict=True)])
