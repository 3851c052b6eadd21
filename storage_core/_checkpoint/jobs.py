"""The jobs of a load, and which of them can be read at once, with no plan."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator
from typing import TypeAlias

from storage_core._base.dtypes import DType
from storage_core._checkpoint.formats.entries import Entry, is_packed
from storage_core._checkpoint.formats.pieces import Pieces
from storage_core._checkpoint.sources.base import Source
from storage_core._copy.staging import CHUNK_BYTES
from storage_core._memory.view import StridedView
from storage_core._placement.spilling import is_spilled

Job: TypeAlias = tuple[Entry, StridedView]
"""Elements in a file, and the view of the same shape that they go to."""

BYTES_PER_PART = 2**12
"""Reading this much takes about as long as the interpreter's work for one part."""

# One system call reads a chunk, and takes a limited number of buffers: a part and a gap for each.
MOST_PARTS = 256


def batches(entries: Collection[Entry], targets: Iterable[StridedView]) -> Iterator[list[Job]]:
    """Give all the jobs at once or, if they are tiny and follow each other in a file, a few.

    The plan for a few is gone before the cycle collector has to look at it.
    """
    jobs, most = zip(entries, targets, strict=True), None
    if len(entries) > MOST_PARTS and len(sources := {entry.source for entry in entries}) == 1:
        starts = [entry.start for entry in entries]
        is_tiny = starts[-1] - starts[0] < len(starts) * BYTES_PER_PART
        if is_tiny and is_at_hand(*sources) and starts == sorted(starts):
            most = MOST_PARTS
    while batch := list(itertools.islice(jobs, most)):
        yield batch


def is_one_read(jobs: list[Job]) -> bool:
    """Say whether jobs need no plan: one small tensor, or a few tiny ones that touch."""
    source, start, is_alone = jobs[0][0].source, jobs[0][0].start, len(jobs) == 1
    end, most = start, CHUNK_BYTES if is_alone else MOST_PARTS * BYTES_PER_PART
    for entry, target in jobs:
        allocation = target.allocation
        is_next = entry.source is source and entry.start == end and entry.nbytes
        if not (is_next and target.is_contiguous and lies_ready(entry, target.dtype)):
            return False
        is_in_memory = allocation.residency is None or (is_alone and not is_spilled(allocation))
        if not (is_in_memory and allocation.context.is_host):
            return False
        end += entry.nbytes
    return len(jobs) <= MOST_PARTS and end - start <= most and is_at_hand(source)


def lies_ready(entry: Entry, dtype: DType) -> bool:
    """Say whether the bytes in the file are the packed elements as `dtype`."""
    is_plain = dtype is entry.dtype and entry.scaling is None and not entry.fixes
    return is_plain and (entry.strides is None or is_packed(entry))


def is_at_hand(source: Source) -> bool:
    """Say whether any range of a source is cheap to read alone."""
    return not (source.is_remote or source.is_sequential or type(source) is Pieces)
