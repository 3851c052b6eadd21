"""Moves tensors from files into their memory, in chunks that several threads share.

Bytes that the host keeps as they are go straight to their place. All others pass through a
staging buffer, so while one chunk is being uploaded the next ones are read and converted.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from storage_core._base import layout
from storage_core._base.dtypes import DType
from storage_core._base.sizes import aligned
from storage_core._checkpoint import chunks, decoding, workers
from storage_core._checkpoint.chunks import Chunk, Job, Part
from storage_core._checkpoint.sources.base import Source
from storage_core._copy import staging
from storage_core._copy.conversion import convert_beyond_link
from storage_core._copy.operations import announce, copy
from storage_core._copy.routes import FROM_STAGING, prepare_for_host
from storage_core._copy.staging import CHUNK_BYTES, MOST_CHUNKS
from storage_core._device.context import DeviceContext
from storage_core._device.streams import StreamState
from storage_core._interop.external import wrap_array
from storage_core._memory import ordering
from storage_core._memory.view import BYTE, StridedView, packed_view
from storage_core._placement.access import Access, submit
from storage_core._placement.devices import host_context

# Starting a thread takes about as long as reading this much.
_BYTES_PER_THREAD = 2**20
_BYTES_PER_PART = 2**12


def read_all(jobs: list[Job], report: Callable[[int], None]) -> None:
    """Fill the views, and `report` each number of bytes that has been read."""
    streams: dict[DeviceContext, StreamState | None] = {}
    planned: list[Job] = []
    transposed: list[Job] = []
    is_guarded = False
    for job in jobs:
        target = job[1]
        allocation = target.allocation
        context = allocation.context
        if context not in streams:
            streams[context] = context.current_stream()
        if allocation.guards:
            is_guarded = True
        if context.is_meta:
            context.count_transfer(target.nbytes, 0)
        elif target.nbytes:
            is_whole = not context.is_host and _is_large_and_transposed(job)
            (transposed if is_whole else planned).append(job)

    def work(task: list[Chunk]) -> Iterator[int]:
        with task[0].source.reader() as source:
            for chunk in task:
                with _on_stream(chunk.context, streams[chunk.context]):
                    _read(chunk, source)
                yield chunk.nbytes

    # A device that spills may have room for only one of the tensors at a time.
    is_tight = any(context.pool.spill is not None for context in streams)
    tasks = chunks.plan(planned, joins=not is_tight)
    # A guard on a target may be this thread's, and then no other thread could write there.
    threads = 1 if is_guarded or is_tight or len(tasks) < 2 else _threads(tasks)
    workers.share(tasks, work, report, threads)
    for job in transposed:
        _read_whole(job, report)
    for _, target in planned if any(streams.values()) else ():
        ordering.wait_for(None, target, False, False)


def _threads(tasks: list[list[Chunk]]) -> int:
    source = tasks[0][0].source
    if source.is_remote:  # Its threads wait for a server, not for a core.
        return min(workers.thread_limit(source.threads), source.threads)
    # Tiny tensors are mostly work for the interpreter, at which threads only hinder each other.
    nbytes = sum([c.nbytes - _BYTES_PER_PART * len(c.parts) for task in tasks for c in task])
    return min(
        workers.usable_cores(), MOST_CHUNKS, source.threads, 1 + max(nbytes, 0) // _BYTES_PER_THREAD
    )


def _is_large_and_transposed(job: Job) -> bool:
    """Say whether each chunk of the file would be scattered all over the target."""
    entry, target = job
    if entry.strides is None or max(entry.nbytes, target.nbytes) <= CHUNK_BYTES // 4:
        return False
    steps = layout.simplify_pair(entry.shape, entry.strides, target.strides)[4]
    return list(map(abs, steps)) != sorted(map(abs, steps), reverse=True)


def _read_whole(job: Job, report: Callable[[int], None]) -> None:
    """Put a tensor in order on the host, since not every device can scatter quickly."""
    entry, target = job
    with staging.scratch(host_context(), target.nbytes) as scratch:
        whole = packed_view(scratch.allocation, 0, target.size, target.dtype, entry.shape, False)
        read_all([(entry, whole)], report)
        copy(target, whole)


@contextmanager
def _on_stream(context: DeviceContext, stream: StreamState | None) -> Iterator[None]:
    """Streams are entered by thread, and the work of all threads belongs on the caller's."""
    if stream is not None:
        context.entered.streams.append(stream)
    try:
        yield
    finally:
        if stream is not None:
            context.entered.streams.pop()


def _read(chunk: Chunk, source: Source) -> None:
    # The guards come before the staging buffer, which another holder of them may be waiting for.
    access = Access((), tuple([part[3] for part in chunk.parts]))
    try:
        if chunk.context.is_host:
            access.begin_for_user(None)
        else:
            access.begin()
        if chunk.room == chunks.MAPPED:
            _read_mapped(chunk, source)
        elif chunk.room:
            _read_staged(chunk, source)
        else:
            _fill(source, chunk.parts, [view.memory() for view in access.writes])
        access.end()
    except BaseException:
        access.end()
        raise


def _fill(source: Source, parts: list[Part], buffers: list[memoryview]) -> None:
    """Read the bytes of each part into its buffer."""
    _, start, _, _, runs = parts[0]
    if runs is not None:
        for number, offset in enumerate(runs.offsets):
            first = number * runs.nbytes
            source.read_into([buffers[0][first : first + runs.nbytes]], start + offset)
        return
    if parts[-1][1] + parts[-1][2] - start > sum(map(len, buffers)):
        # No two gaps share a buffer, since a source may check the CRC of all that it has read.
        wanted, buffers, end = buffers, [], start
        for (_, position, nbytes, _, _), buffer in zip(parts, wanted, strict=True):
            buffers += [memoryview(bytearray(position - end))] if position > end else []
            buffers.append(buffer)
            end = position + nbytes
    source.read_into(buffers, start)


def _read_mapped(chunk: Chunk, source: Source) -> None:
    """Read a part straight into its device's memory."""
    [(_, start, nbytes, target, _)], context = chunk.parts, chunk.context
    began = time.perf_counter()
    if context.host_memory is not None:
        prepare_for_host(target, None)
        source.read_into([target.memory()], start)
    else:
        mapping, handle = context.write_mapping, target.allocation.block.handle
        assert mapping is not None
        views: list[Any] = []

        def map_for_writing(stream: object) -> object:
            views.append(mapping.map_for_writing(handle, target.start, nbytes, stream))
            return views[0]

        try:
            if not submit(context, target, None, map_for_writing, ()):
                _read_staged(replace(chunk, room=nbytes), source)
                return
            source.read_into([views[0][:]], start)
        finally:
            if views and views[0] is not NotImplemented:
                submit(context, target, None, mapping.unmap_written, (handle, views[0]))
    context.count_transfer(nbytes, 0)
    announce(host_context(), context, nbytes, began)


def _read_staged(chunk: Chunk, source: Source) -> None:
    context, used = chunk.context, 0

    def take(nbytes: int, dtype: DType | None) -> StridedView:
        nonlocal used
        view, used = buffer.part(used, nbytes, dtype or BYTE), used + aligned(nbytes)
        return view

    def place_for(part: Part) -> StridedView:
        entry, _, nbytes, target, runs = part
        if runs is not None:
            return take(len(runs.offsets) * runs.nbytes, entry.dtype)
        return target if chunks.is_direct(entry, target) else take(nbytes, entry.dtype)

    with staging.host_buffer(context, chunk.room) as buffer:
        arrivals = [place_for(part) for part in chunk.parts]
        _fill(source, chunk.parts, [view.memory() for view in arrivals])
        for part, arrived in zip(chunk.parts, arrivals, strict=True):
            target = part[3]
            if arrived is target:
                continue
            values = _values(part, arrived)
            if part[0].scaling is not None:
                if context.is_host:
                    decoding.decode(part[0], values, target)
                    continue
                codes, strides = values, layout.c_strides(target.shape)
                values = arrived = take(target.nbytes, target.dtype).at(0, target.shape, strides)
                decoding.decode(part[0], codes, values)
            is_packed = values is arrived and target.is_contiguous
            if is_packed and convert_beyond_link(target, values, FROM_STAGING):
                continue
            if not (context.is_host or (is_packed and target.dtype is values.dtype)):
                # Straight to a device, `copy` might wait for a second buffer while we hold this.
                target, values = _in_order_of(target, values)
                ready = take(target.nbytes, target.dtype)
                copy(ready, values)
                values = ready
            copy(target, values, FROM_STAGING)


def _values(part: Part, arrived: StridedView) -> StridedView:
    """Return the elements of a part in the order of its target, from the bytes that were read."""
    entry, _, _, _, runs = part
    if entry.encoding is None:
        for fix in entry.fixes:
            fix(arrived.unowned_array(arrived.dtype))
        return arrived if runs is None else arrived.at(0, runs.shape, runs.strides)
    assert entry.encoding.decoder is not None
    if runs is not None:
        unit = entry.encoding.nbytes
        arrived = arrived.at(0, (*runs.shape, unit), (*(s * unit for s in runs.strides), 1))
    blocks = np.ravel(arrived.unowned_array(BYTE))
    return wrap_array(entry.encoding.decoder()(blocks))[0]


def _in_order_of(target: StridedView, values: StridedView) -> tuple[StridedView, StridedView]:
    """Describe a copy so that it steps forwards through the target, which may then be packed."""
    strides = values.strides if values.shape == target.shape else layout.c_strides(target.shape)
    shape, first, steps, offset, strides = layout.simplify_pair(
        target.shape, target.strides, strides
    )
    return target.at(first, shape, steps), values.at(offset, shape, strides)
