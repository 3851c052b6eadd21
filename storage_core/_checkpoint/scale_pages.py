"""Shares the reads of scales between the chunks of a load, where each read is dear.

The scales of many weights lie side by side, so one request for a page of them serves many chunks.
Only the latest pages are kept, since the scales of one FP4 weight may take tens of MiB.
"""

from __future__ import annotations

import bisect
import threading
from collections import OrderedDict
from dataclasses import dataclass, field

from storage_core._base import layout
from storage_core._base.sizes import MIB
from storage_core._checkpoint import chunks, decoding
from storage_core._checkpoint.formats.entries import Entry, Scaling
from storage_core._checkpoint.jobs import Job
from storage_core._checkpoint.sources.base import Source

_PAGE_BYTES, _MOST_BYTES = 2 * MIB, 12 * MIB


def share_scales(jobs: list[Job]) -> list[Job]:
    """Return the jobs, with each scale that is remote or compressed read through pages."""
    paged: dict[Source, _Paged] = {}
    cache = _Cache()

    def through_pages(entry: Entry, scaling: Scaling | None) -> Scaling | None:
        if scaling is None:
            return None
        grid = scaling.grid
        if grid.source.is_remote or grid.source.is_sequential:
            if grid.source not in paged:
                paged[grid.source] = _Paged(grid.source, cache)
            paged[grid.source].wanted.append(_bytes_of(decoding.box_of_scales(entry, scaling)))
            grid = grid._replace(source=paged[grid.source])
        return scaling._replace(grid=grid, second=through_pages(entry, scaling.second))

    jobs = [(e._replace(scaling=through_pages(e, e.scaling)), view) for e, view in jobs]
    for source in paged.values():
        source.cut_pages()
    return jobs


def _bytes_of(box: Entry) -> tuple[int, int]:
    assert box.dtype is not None
    count = layout.extent(box.shape, box.strides or ())[1]
    return box.start, box.start + count * box.dtype.itemsize


@dataclass(eq=False)
class _Page:
    start: int
    end: int
    data: bytes | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)


class _Cache:
    """The pages that hold data, from the least recently used on."""

    def __init__(self) -> None:
        self._pages: OrderedDict[_Page, None] = OrderedDict()
        self._nbytes = 0
        self._lock = threading.Lock()

    def data_of(self, page: _Page, source: Source) -> bytes:
        with page.lock:
            data = page.data or source.read(page.start, page.end - page.start)
            with self._lock:
                self._nbytes += 0 if page in self._pages else len(data)
                page.data, self._pages[page] = data, None
                self._pages.move_to_end(page)
                self._trim()
        return data

    def _trim(self) -> None:
        while self._nbytes > _MOST_BYTES:
            oldest = self._pages.popitem(last=False)[0]
            oldest.data, self._nbytes = None, self._nbytes - (oldest.end - oldest.start)


class _Paged(Source):
    """Serves any bytes within the `wanted` ranges of another source."""

    def __init__(self, inner: Source, cache: _Cache) -> None:
        self.name, self.size = inner.name, inner.size
        self.wanted: list[tuple[int, int]] = []
        self._inner, self._cache = inner, cache
        self._pages: list[_Page] = []

    def cut_pages(self) -> None:
        pages, gap = self._pages, chunks.small_gap(self._inner)
        for start, end in sorted(self.wanted):
            if pages and start <= pages[-1].end + gap and start < pages[-1].start + _PAGE_BYTES:
                last = pages.pop()
                start, end = last.start, max(last.end, end)
            start = max(start, pages[-1].end) if pages else start
            pages += [
                _Page(at, min(at + _PAGE_BYTES, end)) for at in range(start, end, _PAGE_BYTES)
            ]

    def read_into(self, buffers: list[memoryview], position: int) -> None:
        for buffer in buffers:
            while buffer:
                page = self._pages[bisect.bisect(self._pages, position, key=lambda p: p.end)]
                data = memoryview(self._cache.data_of(page, self._inner))[position - page.start :]
                count = min(len(data), len(buffer))
                buffer[:count] = data[:count]
                buffer, position = buffer[count:], position + count
