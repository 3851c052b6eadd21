"""The backing of a lazy tensor: its entry in a checkpoint, of which any range can be read again."""

from __future__ import annotations

import math
from collections.abc import Iterator
from time import perf_counter

from storage_core._base import cython, layout
from storage_core._base.dtypes import DType
from storage_core._checkpoint.formats.entries import Entry, sources_of
from storage_core._checkpoint.jobs import Job, is_at_hand, lies_ready
from storage_core._checkpoint.reading import read_all
from storage_core._checkpoint.selecting import sliced
from storage_core._checkpoint.sources import direct
from storage_core._copy import staging, streaming, transfers
from storage_core._copy.operations import copy
from storage_core._memory.allocation import Allocation
from storage_core._memory.view import BYTE, StridedView, flat_view
from storage_core._placement.devices import host_context


@cython.no_gc  # The Residency that holds it hides it from the collector anyway.
@cython.cclass
class Stored:
    """The elements of `entry` as `dtype`, packed in C order. `files` keeps their sources open."""

    __slots__ = ("dtype", "entry", "files", "is_direct")

    host_copy = None
    is_slow = True

    def __init__(self, entry: Entry, dtype: DType, files: object, is_direct: bool) -> None:
        self.entry, self.dtype, self.files, self.is_direct = entry, dtype, files, is_direct

    def read_into(self, target: Allocation, start: int, offset: int, nbytes: int) -> None:
        began, is_new = perf_counter(), not target.guards
        if not is_new:  # It is the caller's own memory, which other values should not reach.
            self._require_unchanged()
        with direct.chosen(self.is_direct, nbytes):
            self._read(flat_view(target, start, nbytes, BYTE, False), offset, is_new)
        self._require_unchanged()
        transfers.report("checkpoint", target.context.device, nbytes, began)

    def _require_unchanged(self) -> None:
        for source in sources_of(self.entry):
            source.require_unchanged()

    def _read(self, target: StridedView, offset: int, is_new: bool) -> None:
        itemsize, entry = self.dtype.itemsize, self.entry
        source, start = entry.source, entry.start + offset
        is_short = 0 < target.nbytes <= staging.CHUNK_BYTES
        if is_short and lies_ready(entry, self.dtype) and is_at_hand(source):  # It needs no plan.
            in_place = streaming.can_receive_in_place(target, is_new)
            streaming.receive(
                target, lambda memory, at: source.read_into([memory], start + at), in_place=in_place
            )
            return
        # An encoded row is decoded whole.
        unit = itemsize * (1 if entry.encoding is None else entry.shape[-1])
        base = target.allocation.position()[1] if target.allocation.block.external else 0
        if not (offset % unit or target.nbytes % unit or (base + target.start) % itemsize):
            elements = target.part(0, target.nbytes, self.dtype)
            read_all(
                list(_boxes(entry, elements, offset // itemsize)), lambda _: None, is_new=is_new
            )
            return
        step = max(staging.chunk_bytes(), unit)
        for done in range(0, target.nbytes, step):
            part, before = target.part(done, step), (offset + done) % unit
            nbytes = before + part.nbytes + -(before + part.nbytes) % unit
            with staging.scratch(host_context(), nbytes) as scratch:
                self._read(scratch, offset + done - before, is_new=True)
                copy(part, scratch.part(before, part.nbytes))


def _boxes(entry: Entry, target: StridedView, first: int) -> Iterator[Job]:
    """Cut the elements from the `first` on into a few slices, each with its part of `target`."""
    shape, count = entry.shape, target.size
    if count == math.prod(shape):
        yield entry, target.at(0, shape, layout.c_strides(shape))
        return
    row, done = math.prod(shape[1:]), 0
    while done < count:
        index, within = divmod(first + done, row)
        rows = 0 if within else (count - done) // row
        size = rows * row or min(row - within, count - done)
        key = slice(index, index + rows) if rows else index
        yield from _boxes(sliced(entry, key), target.at(done, (size,), (1,)), within)
        done += size
