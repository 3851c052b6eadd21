"""Moves tensors from files into their memory, in chunks that several threads share.

Bytes that the host keeps as they are go straight to their place. All others pass through a
staging slot, so while one chunk is being uploaded the next ones are read and converted.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import NamedTuple

from storage_core.dtypes import DType
from storage_core.files import workers
from storage_core.files.checkpoint import File, Stored
from storage_core.memory import ordering, staging
from storage_core.memory.allocation import Span
from storage_core.memory.engine import Queue
from storage_core.memory.place import SLOT_BYTES, SLOTS, Place, host
from storage_core.memory.region import Region
from storage_core.sizes import ALIGNMENT, aligned
from storage_core.transfer import operations, routes
from storage_core.transfer.conversion import convert

# One system call reads a chunk, and takes a limited number of buffers.
_MOST_PARTS = 256


class _Part(NamedTuple):
    """Elements of one tensor: `nbytes` of `stored` in the file, which become `target`."""

    target: Span
    dtype: DType
    stored: DType
    nbytes: int


@dataclass
class _Chunk:
    """Parts that follow each other in a file. With their conversions they fill `room` bytes."""

    file: File
    start: int
    nbytes: int = 0
    room: int = 0
    parts: list[_Part] = field(default_factory=list)


def read_all(
    tensors: list[tuple[Stored, Region]], place: Place, report: Callable[[int], None]
) -> None:
    """Fill new regions on `place`, and `report` each number of bytes that has been read."""
    queue = place.engine.queue()
    if place.is_host:
        # A reused block may still be the end of a copy on some device's stream.
        _await(tensors)
    chunks = _chunks(tensors)
    threads = min(workers.usable_cores(), SLOTS)
    workers.share(chunks, lambda chunk: _read(chunk, place, queue), report, threads)
    _await(tensors)


def _await(tensors: list[tuple[Stored, Region]]) -> None:
    for _, region in tensors:
        if region.allocation.block.marks:
            ordering.follow(None, region.extent(), write=region.allocation.place.is_host)


def _chunks(tensors: list[tuple[Stored, Region]]) -> list[_Chunk]:
    chunks: list[_Chunk] = []
    in_file_order = sorted(tensors, key=lambda pair: (pair[0].file.descriptor, pair[0].entry.start))
    for (file, entry), region in in_file_order:
        position = entry.start
        for part, room in _parts(region, entry.dtype):
            last = chunks[-1] if chunks else None
            if (
                last is None
                or (last.file, last.start + last.nbytes) != (file, position)
                or last.room + room > SLOT_BYTES
                or len(last.parts) == _MOST_PARTS
            ):
                chunks.append(last := _Chunk(file, position))
            last.parts.append(part)
            last.nbytes += part.nbytes
            last.room += room
            position += part.nbytes
    return chunks


def _parts(region: Region, stored: DType) -> Iterator[tuple[_Part, int]]:
    """Cut a tensor into parts that fit a slot, and give each with the room that it needs there."""
    allocation, dtype, size = region.allocation, region.dtype, region.size
    staged = 0 if dtype is stored or allocation.place.is_host else dtype.itemsize
    step = SLOT_BYTES // (stored.itemsize + staged) // ALIGNMENT * ALIGNMENT
    for first in range(0, size, step):
        count = min(step, size - first)
        target = Span(allocation, first * dtype.itemsize, count * dtype.itemsize)
        part = _Part(target, dtype, stored, count * stored.itemsize)
        yield part, aligned(part.nbytes) + aligned(count * staged)


def _read(chunk: _Chunk, place: Place, queue: Queue | None) -> int:
    if place.is_host and all(part.dtype is part.stored for part in chunk.parts):
        chunk.file.read_into([part.target.memory() for part in chunk.parts], chunk.start)
        return chunk.nbytes
    with ExitStack() as stack:
        if queue is not None:
            # Streams are entered by thread, and this work belongs on the caller's.
            place.engine.entered.queues.append(queue)
            stack.callback(place.engine.entered.queues.pop)
        _read_through(stack.enter_context(staging.slot(place, chunk.room)), chunk, place)
    return chunk.nbytes


def _read_through(slot: Span, chunk: _Chunk, place: Place) -> None:
    used = 0

    def take(nbytes: int) -> Span:
        nonlocal used
        span, used = slot.part(used, nbytes), used + aligned(nbytes)
        return span

    arrivals = [
        part.target if place.is_host and part.dtype is part.stored else take(part.nbytes)
        for part in chunk.parts
    ]
    chunk.file.read_into([span.memory() for span in arrivals], chunk.start)
    for (target, dtype, stored, _), arrived in zip(chunk.parts, arrivals, strict=True):
        ready = arrived
        if dtype is not stored:
            # Converting straight to a device would wait for a second slot while holding this one.
            ready = target if place.is_host else take(target.nbytes)
            convert(ready, dtype, arrived, stored)
        if not place.is_host:
            began = time.perf_counter()
            routes.upload(target, ready, wait=False)
            operations.announce(host(), place, target.nbytes, began)
