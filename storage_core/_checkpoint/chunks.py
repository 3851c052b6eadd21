"""Plans the reads of a load: large tensors are cut into parts, and small neighbours are joined.

Each chunk fits one staging buffer, with everything that is made from it on the host.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from storage_core._base import layout
from storage_core._base.layout import Axes
from storage_core._base.sizes import ALIGNMENT, aligned
from storage_core._checkpoint.formats.entries import Entry, moved, stored_shape
from storage_core._checkpoint.jobs import MOST_PARTS, Job, is_at_hand, lies_ready
from storage_core._checkpoint.sources.base import Source
from storage_core._copy.staging import CHUNK_BYTES, chunk_bytes, chunk_bytes_among
from storage_core._copy.streaming import can_receive_in_place
from storage_core._device.context import DeviceContext
from storage_core._memory.view import StridedView

_MOST_RUNS = 2**14
# Decoding needs memory beside its staging buffers, so those are smaller. A remote source has
# many more threads, and keeps pages of scales too.
_DECODING_ROOM, _REMOTE_DECODING_ROOM = CHUNK_BYTES // 4, CHUNK_BYTES // 8
# What is read with its gaps should still be in the processor's cache when it is picked apart.
_GAPS_ROOM = CHUNK_BYTES // 2
_new = tuple.__new__  # Twice as fast as calling a NamedTuple.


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


class Part(NamedTuple):
    """Of this tensor, from byte `start` on, `nbytes` of packed elements go to `target`.

    Attributes:
        room: The staging memory that it needs. With none, it is read straight into its target.
    """

    entry: Entry
    start: int
    nbytes: int
    target: StridedView
    runs: Runs | None
    room: int


@dataclass(slots=True)
class Chunk:
    """Parts that follow each other in one source, for one device, and their sums."""

    source: Source
    context: DeviceContext
    parts: list[Part]
    room: int = 0
    nbytes: int = 0


def plan(jobs: list[Job], *, joins: bool, is_new: bool, is_serial: bool) -> list[list[Chunk]]:
    """Return lists of chunks. Threads may share the lists, but each is to be read in order."""
    by_source: dict[Source, list[Job]] = {}
    for source, run in itertools.groupby(jobs, lambda job: job[0].source):
        by_source.setdefault(source, []).extend(run)
    tasks, whole_room = [], chunk_bytes()
    for source, its_jobs in by_source.items():
        its_jobs.sort(key=lambda job: job[0].start)
        most, most_room = CHUNK_BYTES, whole_room
        if source.is_remote:
            source.prepare(nbytes := sum([_reach(entry) for entry, _ in its_jobs]))
            if source.is_remote and not is_serial:  # Each connection gets a chunk and a buffer.
                most = min(most, max(aligned(nbytes // source.threads), source.request_bytes))
                most_room = chunk_bytes_among(source.threads)
        parts = _parts(its_jobs, is_new, most, most_room)
        chunks = _join(source, parts, joins, most, most_room)
        tasks += [chunks] if source.is_sequential else [[chunk] for chunk in chunks]
    return tasks


def small_gap(source: Source) -> int:
    """Return how many unwanted bytes are always read to save a request."""
    return source.request_bytes // 16


def is_direct(entry: Entry, target: StridedView) -> bool:
    """Say whether packed bytes from the file can be read straight into a target on the host."""
    is_plain = target.dtype is entry.dtype and not entry.fixes
    return is_plain and target.is_contiguous and target.allocation.context.is_host


def is_decoded(entry: Entry) -> bool:
    return entry.encoding is not None or entry.scaling is not None


def _room_for(entry: Entry, most_room: int) -> int:
    if not is_decoded(entry):
        return most_room
    return min(most_room, _REMOTE_DECODING_ROOM if entry.source.is_remote else _DECODING_ROOM)


def _reach(entry: Entry) -> int:
    """Return about how many bytes it takes to read a tensor, with the gaps between its columns."""
    if entry.strides is None or entry.skips_rows:
        return entry.nbytes
    low, high = layout.extent(entry.shape, entry.strides)
    return entry.nbytes * (high - low) // math.prod(entry.shape)


def _join(
    source: Source, parts: Iterator[Part], joins: bool, most: int, most_room: int
) -> list[Chunk]:
    chunks: list[Chunk] = []
    gap, members, last_context = small_gap(source), list[Part](), None
    end = total = needed = 0
    for part in parts:
        entry, start, nbytes, target, runs, room = part
        total, needed, context = total + nbytes, needed + room, target.allocation.context
        is_alone = runs is not None or not (room or context.is_host) or not joins
        if (
            is_alone
            or context is not last_context
            or not 0 <= start - end <= gap
            or total > most
            or (needed and needed > _room_for(entry, most_room))
            or len(members) == MOST_PARTS
        ):
            members, total, needed = [], nbytes, room
            chunks.append(chunk := Chunk(source, context, members))
            last_context = None if is_alone else context
        members.append(part)
        chunk.nbytes, chunk.room, end = total, needed, start + nbytes
    return chunks


def _parts(jobs: list[Job], is_new: bool, most: int, most_room: int) -> Iterator[Part]:
    for entry, target in jobs:
        if not (target.is_contiguous and lies_ready(entry, target.dtype)):
            cut = _cut if entry.scaling is None else _cut_scaled
            yield from cut(entry, target, _room_for(entry, most_room))
        elif entry.nbytes <= most and target.allocation.context.is_host:
            yield _new(Part, (entry, entry.start, entry.nbytes, target, None, 0))
        else:
            in_place = can_receive_in_place(target, is_new)
            step = most if in_place else most_room
            for offset in range(0, entry.nbytes, step):
                view = target.part(offset, step, target.dtype)
                room = 0 if in_place else aligned(view.nbytes)
                yield Part(entry, entry.start + offset, view.nbytes, view, None, room)


def _cut(entry: Entry, target: StridedView, most_room: int) -> Iterator[Part]:
    """Cut a tensor in the order of the file. A unit is an element, or a block of encoded ones."""
    shape, steps, context = entry.shape, target.strides, target.allocation.context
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

    is_solid = strides in ((), (1,))
    if not is_solid and context.is_host and is_at_hand(entry.source):
        most_room = min(most_room, _GAPS_ROOM)
    is_ready = is_solid and target.dtype is entry.dtype and target.is_contiguous
    # For a device, the host first makes a packed copy in the target's dtype.
    ready = (
        0 if context.is_host or (is_ready and steps in ((), (1,))) else elements * target.itemsize
    )
    if entry.encoding is not None:  # It is decoded in the order of the file, and then put in order.
        ready *= 2
    separate = _separate_axes(shape, strides, _gap(entry) // unit)
    for index, lengths in _boxes(shape, strides, separate, most_room, unit + ready):
        start = entry.start + (first + _dot(index, strides)) * unit
        view = target.at(target_first + _dot(index, steps), lengths + inner[0], steps + inner[1])
        nbytes = math.prod(lengths) * unit
        if is_solid:
            runs, arrived = None, 0 if is_direct(entry, view) else nbytes
        else:
            runs = _runs(lengths, strides, separate, unit)
            arrived = len(runs.offsets) * runs.nbytes
            if is_direct(entry, view) and runs.strides == layout.c_strides(lengths):
                arrived = 0  # Each run goes straight to its place.
        room = aligned(arrived) + aligned(math.prod(lengths) * ready)
        yield Part(entry, start, nbytes, view, runs, room + (ALIGNMENT if inner[0] else 0))


def _cut_scaled(entry: Entry, target: StridedView, most_room: int) -> Iterator[Part]:
    """Cut a scaled weight into boxes, each with an Entry of its own that finds its scales."""
    per_byte = 1 if entry.encoding is None else entry.encoding.elements
    strides = entry.strides or layout.c_strides(entry.shape)
    shape, first, strides, target_first, steps = _sorted_pair(entry.shape, strides, target.strides)
    if not shape or (per_byte > 1 and strides[-1] % per_byte == 0):
        # Only the last axis of FP4 may step within bytes, and there always is a last axis.
        shape, strides, steps = (*shape, 1), (*strides, 1), (*steps, 1)
    # For a device it is decoded in the order of the file, and then put in order.
    ready = 0 if target.allocation.context.is_host else 2 * target.itemsize
    separate = _separate_axes(shape, strides, _gap(entry) * per_byte)
    separate = min(separate, len(shape) - (per_byte > 1))
    byte_strides = strides if per_byte == 1 else (*(s // per_byte for s in strides[:-1]), 1)
    # An element counts as a byte, unless the rows are sure to be cut only between bytes.
    starts_a_byte = moved(entry, first).start == moved(entry, first + 1).start
    is_even = starts_a_byte and strides[-1] == 1 and shape[-1] % 2 == 0
    unit_room = ready + (1 / per_byte if is_even else 1)
    for index, lengths in _boxes(shape, strides, separate, most_room, unit_room):
        count = math.prod(lengths)
        box = moved(entry, first + _dot(index, strides))._replace(shape=lengths, strides=strides)
        view = target.at(target_first + _dot(index, steps), lengths, steps)
        stored, runs = stored_shape(box), None
        arrived = nbytes = count // per_byte
        if math.prod(stored) != nbytes or layout.simplify(stored, byte_strides)[1] not in (
            (),
            (1,),
        ):
            runs = _runs(stored, byte_strides, separate, 1)
            arrived = len(runs.offsets) * runs.nbytes
        room = aligned(arrived) + aligned(count * ready) + ALIGNMENT
        yield Part(box, box.start, nbytes, view, runs, room)


def _gap(entry: Entry) -> int:
    """Rows that a slice skips are not read. Between columns, it is faster to read through a gap."""
    return small_gap(entry.source) if entry.skips_rows else entry.source.request_bytes


def _boxes(
    shape: Axes, strides: Axes, separate: int, room: int, unit_room: float
) -> Iterator[tuple[Axes, Axes]]:
    """Give the first index and the shape of each part that fits the room."""
    most = int((room - 3 * ALIGNMENT) / unit_room)
    block = _block(shape, strides, separate, most // ALIGNMENT * ALIGNMENT or most)
    for index in itertools.product(*map(range, [0] * len(shape), shape, block)):
        yield index, tuple(min(b, n - i) for b, n, i in zip(block, shape, index, strict=True))


def _sorted_pair(shape: Axes, strides: Axes, others: Axes) -> tuple[Axes, int, Axes, int, Axes]:
    """Do as `layout.simplify_pair` but merge no axes, so that each part is a box of the tensor."""
    axes = [axis for axis in zip(shape, strides, others, strict=True) if axis[0] > 1]
    first = sum([(length - 1) * stride for length, stride, _ in axes if stride < 0])
    other_first = sum([(length - 1) * other for length, stride, other in axes if stride < 0])
    forwards = sorted([(abs(s), other if s > 0 else -other, n) for n, s, other in axes])[::-1]
    strides, others, shape = zip(*forwards, strict=True) if axes else ((), (), ())
    return shape, first, strides, other_first, others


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
