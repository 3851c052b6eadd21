"""Moves tensors from files into their memory, in chunks that several threads share.

Bytes that the host keeps as they are go straight to their place. All others pass through a
staging buffer, so while one chunk is being uploaded the next ones are read and converted.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

from storage_core._base import layout
from storage_core._base.dtypes import DType
from storage_core._base.sizes import aligned
from storage_core._checkpoint import chunks, decoding, scale_pages, workers
from storage_core._checkpoint.chunks import Chunk, Part
from storage_core._checkpoint.formats import pieces
from storage_core._checkpoint.formats.entries import Entry, stored_shape
from storage_core._checkpoint.jobs import BYTES_PER_PART, Job, is_one_read
from storage_core._checkpoint.sources import direct, wide
from storage_core._checkpoint.sources.base import Source
from storage_core._copy import staging, streaming, transfers
from storage_core._copy.conversion import convert_beyond_link
from storage_core._copy.operations import copy, overwrite
from storage_core._copy.routes import OWN_BUFFER
from storage_core._copy.staging import CHUNK_BYTES, MOST_CHUNKS
from storage_core._memory import ordering
from storage_core._memory.view import BYTE, StridedView, covers_allocation, packed_view
from storage_core._placement.access import Access, guarded
from storage_core._placement.devices import host_context
from storage_core._placement.spilling import is_spilled

# Starting a thread takes about as long as reading this much.
_BYTES_PER_THREAD = 2**20


def read_all(jobs: list[Job], report: Callable[[int], None], *, is_new: bool = False) -> None:
    """Fill the views, and `report` each number of bytes that has been read.

    `is_new` says that no other thread can have any of their allocations yet.
    """
    if jobs and is_one_read(jobs):
        targets = [target for _, target in jobs]
        access = Access(reads=(), writes=tuple(targets))
        guarded(access, _read_once, jobs[0][0], targets, bring_back=True)
        report(jobs[-1][0].start + jobs[-1][0].nbytes - jobs[0][0].start)
        return
    planned: list[Job] = []
    transposed: list[Job] = []
    is_guarded = is_tight = is_queued = is_scaled = False
    for job in pieces.split_jobs(_overwrite_spilled(jobs, report)):
        target = job[1]
        allocation = target.allocation
        context = allocation.context
        # A guard on a target may be this thread's, and then no other thread could write there.
        is_guarded = is_guarded or bool(allocation.guards)
        # A device that spills may have room for only one of the tensors at a time.
        is_tight = is_tight or allocation.residency is not None
        if context.is_meta:
            transfers.count(context, target.nbytes, 0)
        elif target.nbytes:
            is_queued = is_queued or not context.is_host
            is_scaled = is_scaled or job[0].scaling is not None
            is_whole = not context.is_host and _is_large_and_transposed(job)
            (transposed if is_whole else planned).append(job)

    def work(task: list[Chunk]) -> Iterator[int]:
        with task[0].source.reader() as reader:
            source = wide.widened(reader) if threads == 1 and reader.is_remote else reader
            for chunk in task:
                # The guards come before the staging buffer, which a holder of them may wait for.
                access = Access(reads=(), writes=tuple([part.target for part in chunk.parts]))
                guarded(access, _read, chunk, source, bring_back=True)
                yield chunk.nbytes

    if is_scaled:
        planned = scale_pages.share_scales(planned)
    is_serial = is_guarded or is_tight
    tasks = chunks.plan(planned, joins=not is_tight, is_new=is_new, is_serial=is_serial)
    threads = 1 if is_serial or len(tasks) < 2 else _threads(tasks)
    workers.share(tasks, work, report, threads)
    for job in transposed:
        _read_whole(job, report)
    for _, target in planned if is_queued else ():
        ordering.wait_for(None, target, write=False, replace=False)


def _overwrite_spilled(jobs: list[Job], report: Callable[[int], None]) -> list[Job]:
    """Read into each spilled allocation that is a target as a whole, and return the other jobs."""

    def read(entry: Entry, target: StridedView) -> None:
        read_all([(entry, target)], report, is_new=not target.allocation.guards)

    others = []
    for job in jobs:
        entry, target = job
        if is_spilled(target.allocation) and covers_allocation(target):
            overwrite(target, partial(read, entry))
        else:
            others.append(job)
    return others


def _threads(tasks: list[list[Chunk]]) -> int:
    firsts = [task[0] for task in tasks]
    source = next((chunk.source for chunk in firsts if chunk.source.is_remote), firsts[0].source)
    if source.is_remote or direct.choice.get():  # They wait for a server or a disk, not for a core.
        threads = min(workers.thread_limit(source.threads), source.threads)
        room = max([chunk.room for chunk in firsts])
        if room and not source.is_remote:  # The other half is for the buffers of direct reads.
            room = staging.chunk_bytes()
        return min(threads, staging.buffers_with_room(room)) if room else threads
    # Tiny tensors are mostly work for the interpreter, at which threads only hinder each other.
    nbytes = sum([c.nbytes - BYTES_PER_PART * len(c.parts) for task in tasks for c in task])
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


def _read_once(first: Entry, targets: list[StridedView]) -> None:
    first.source.read_into(streaming.memory_to_fill(targets), first.start)


def _read(chunk: Chunk, source: Source) -> None:
    if chunk.room:
        _read_staged(chunk, source)
    elif chunk.context.is_host:
        _fill(source, chunk.parts, [part.target for part in chunk.parts])
    else:
        [part] = chunk.parts
        streaming.receive(
            part.target,
            lambda memory, at: source.read_into([memory], part.start + at),
            in_place=True,
        )


def _fill(source: Source, parts: list[Part], views: list[StridedView]) -> None:
    """Read the bytes of each part into its view of host memory."""
    buffers = streaming.memory_to_fill(views)
    start, runs = parts[0].start, parts[0].runs
    if runs is not None:
        source.read_runs(buffers[0], start, runs.offsets)
        return
    if parts[-1].start + parts[-1].nbytes - start > sum(map(len, buffers)):
        # No two gaps share a buffer, since a source may check the CRC of all that it has read.
        wanted, buffers, end = buffers, [], start
        for part, buffer in zip(parts, wanted, strict=True):
            buffers += [memoryview(bytearray(part.start - end))] if part.start > end else []
            buffers.append(buffer)
            end = part.start + part.nbytes
    source.read_into(buffers, start)


def _read_staged(chunk: Chunk, source: Source) -> None:
    context, used = chunk.context, 0

    def take(nbytes: int, dtype: DType | None) -> StridedView:
        nonlocal used
        view, used = buffer.part(used, nbytes, dtype or BYTE), used + aligned(nbytes)
        return view

    def place_for(part: Part) -> StridedView:
        entry, _, nbytes, target, runs, _ = part
        if runs is not None:
            return take(len(runs.offsets) * runs.nbytes, entry.dtype)
        return target if chunks.is_direct(entry, target) else take(nbytes, entry.dtype)

    with staging.host_buffer(context, chunk.room) as buffer:
        arrivals = [place_for(part) for part in chunk.parts]
        _fill(source, chunk.parts, arrivals)
        for part, arrived in zip(chunk.parts, arrivals, strict=True):
            target = part.target
            if arrived is target:
                continue
            values = _values(part, arrived)
            if chunks.is_decoded(part.entry):
                if context.is_host:
                    decoding.decode(part.entry, values, target)
                    continue
                codes, strides = values, layout.c_strides(target.shape)
                values = arrived = take(target.nbytes, target.dtype).at(0, target.shape, strides)
                decoding.decode(part.entry, codes, values)
            is_packed = values is arrived and target.is_contiguous
            if is_packed and convert_beyond_link(target, values, OWN_BUFFER):
                continue
            if not (context.is_host or (is_packed and target.dtype is values.dtype)):
                # Straight to a device, `copy` might wait for a second buffer while we hold this.
                target, values = _in_order_of(target, values)
                ready = take(target.nbytes, target.dtype)
                copy(ready, values)
                values = ready
            copy(target, values, OWN_BUFFER)


def _values(part: Part, arrived: StridedView) -> StridedView:
    """Return the elements of a part in the order of its target, or the bytes that encode them."""
    entry, runs = part.entry, part.runs
    for fix in entry.fixes:
        fix(arrived.unowned_array(arrived.dtype))
    if entry.encoding is not None and entry.scaling is None:
        unit = entry.encoding.nbytes
        if runs is not None:
            return arrived.at(0, (*runs.shape, unit), (*(s * unit for s in runs.strides), 1))
        shape = (*part.target.shape[:-1], unit)
    elif runs is not None:
        return arrived.at(0, runs.shape, runs.strides)
    elif entry.scaling is not None:
        shape = stored_shape(entry)
    else:
        return arrived
    return arrived.at(0, shape, layout.c_strides(shape))


def _in_order_of(target: StridedView, values: StridedView) -> tuple[StridedView, StridedView]:
    """Describe a copy so that it steps forwards through the target, which may then be packed."""
    strides = values.strides if values.shape == target.shape else layout.c_strides(target.shape)
    shape, first, steps, offset, strides = layout.simplify_pair(
        target.shape, target.strides, strides
    )
    return target.at(first, shape, steps), values.at(offset, shape, strides)
