"""Moves tensors from files into their memory, in chunks that several threads share.

Bytes that the host keeps as they are go straight to their place. All others pass through a
staging buffer, so while one chunk is being uploaded the next ones are read and converted.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import NamedTuple

from storage_core._base.dtypes import DType
from storage_core._base.sizes import ALIGNMENT, aligned
from storage_core._copy.conversion import convert, convert_beyond_link
from storage_core._copy.operations import copy
from storage_core._copy.routes import FROM_STAGING
from storage_core._io import workers
from storage_core._io.checkpoint import File, Stored
from storage_core._memory import ordering, staging
from storage_core._memory.staging import CHUNK_BYTES, MOST_CHUNKS
from storage_core._memory.view import StridedView
from storage_core._runtime.context import DeviceContext
from storage_core._runtime.streams import StreamState

# One system call reads a chunk, and takes a limited number of buffers.
_MOST_PARTS = 256


class _Part(NamedTuple):
    """Elements of one tensor: `nbytes` of `stored` in the file, which become `target`."""

    target: StridedView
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
    tensors: list[tuple[Stored, StridedView]], context: DeviceContext, report: Callable[[int], None]
) -> None:
    """Fill new regions on `context`, and `report` each number of bytes that has been read."""
    stream = context.current_stream()
    if context.is_host:
        # A reused block may still be the end of a copy on some device's stream.
        _await(tensors)
    chunks = _chunks(tensors)
    threads = min(workers.usable_cores(), MOST_CHUNKS)
    workers.share(chunks, lambda chunk: _read(chunk, context, stream), report, threads)
    _await(tensors)


def _await(tensors: list[tuple[Stored, StridedView]]) -> None:
    for _, view in tensors:
        ordering.wait_for(None, view, view.allocation.context.is_host, False)


def _chunks(tensors: list[tuple[Stored, StridedView]]) -> list[_Chunk]:
    chunks: list[_Chunk] = []
    in_file_order = sorted(tensors, key=lambda pair: (pair[0].file.descriptor, pair[0].entry.start))
    for (file, entry), view in in_file_order:
        position = entry.start
        for part, room in _parts(view, entry.dtype):
            last = chunks[-1] if chunks else None
            if (
                last is None
                or (last.file, last.start + last.nbytes) != (file, position)
                or last.room + room > CHUNK_BYTES
                or len(last.parts) == _MOST_PARTS
            ):
                chunks.append(last := _Chunk(file, position))
            last.parts.append(part)
            last.nbytes += part.nbytes
            last.room += room
            position += part.nbytes
    return chunks


def _parts(view: StridedView, stored: DType) -> Iterator[tuple[_Part, int]]:
    """Cut a tensor into parts that fit a staging buffer, each with the room that it needs."""
    allocation, dtype, size = view.allocation, view.dtype, view.size
    staged = 0 if dtype is stored or allocation.context.is_host else dtype.itemsize
    step = CHUNK_BYTES // (stored.itemsize + staged) // ALIGNMENT * ALIGNMENT
    for first in range(0, size, step):
        count = min(step, size - first)
        target = view.part(first * dtype.itemsize, count * dtype.itemsize, dtype)
        part = _Part(target, stored, count * stored.itemsize)
        yield part, aligned(part.nbytes) + aligned(count * staged)


def _read(chunk: _Chunk, context: DeviceContext, stream: StreamState | None) -> int:
    if context.is_host and all(part.target.dtype is part.stored for part in chunk.parts):
        chunk.file.read_into([part.target.memory() for part in chunk.parts], chunk.start)
        return chunk.nbytes
    with ExitStack() as stack:
        if stream is not None:
            # Streams are entered by thread, and this work belongs on the caller's.
            context.entered.streams.append(stream)
            stack.callback(context.entered.streams.pop)
        _read_through(stack.enter_context(staging.host_buffer(context, chunk.room)), chunk, context)
    return chunk.nbytes


def _read_through(buffer: StridedView, chunk: _Chunk, context: DeviceContext) -> None:
    used = 0

    def take(nbytes: int, dtype: DType) -> StridedView:
        nonlocal used
        view, used = buffer.part(used, nbytes, dtype), used + aligned(nbytes)
        return view

    arrivals = [
        target if context.is_host and target.dtype is stored else take(nbytes, stored)
        for target, stored, nbytes in chunk.parts
    ]
    chunk.file.read_into([view.memory() for view in arrivals], chunk.start)
    for (target, stored, _), arrived in zip(chunk.parts, arrivals, strict=True):
        ready = arrived
        if target.dtype is not stored:
            if convert_beyond_link(target, arrived, FROM_STAGING):
                continue
            # Converting straight to a device would wait for a second buffer while holding this one.
            ready = target if context.is_host else take(target.nbytes, target.dtype)
            convert(ready, arrived)
        if not context.is_host:
            copy(target, ready, FROM_STAGING)
