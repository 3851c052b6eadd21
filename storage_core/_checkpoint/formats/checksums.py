"""Checks the CRCs of ranges of a file as a side effect of reading it, in any order, on any threads.

A range is checked by the read that completes it. Only one that was read in too many scattered
pieces, as a lazy and transposed tensor is, is read again for the sake of its check.
"""

from __future__ import annotations

import bisect
import functools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from storage_core._checkpoint import workers
from storage_core._checkpoint.sources.base import Mapper, Source

try:  # The extra `cpu` brings this one, which is several times as fast.
    from zlib_ng.zlib_ng import crc32
except ImportError:
    from zlib import crc32

# Threads finish nearly in order, so only the pieces of slices wait for long.
_MOST_WAITING = 4096
_REREAD_BYTES = 2**22
_POLYNOMIAL, _ONE = 0xEDB88320, 1 << 31  # The bits are reversed, as in zlib.


@dataclass(slots=True)
class Range:
    """Bytes whose CRC is to be `crc`.

    Attributes:
        damaged: Makes the error for a mismatch.
        prefixes: The CRC from `start` up to each position that reads have reached.
        nbytes_read: How much of it has been read, with repeats.
        is_sound: None until all of it has been read.
    """

    start: int
    end: int
    crc: int
    damaged: Callable[[], Exception]
    prefixes: dict[int, int] = field(default_factory=dict)
    nbytes_read: int = 0
    is_sound: bool | None = None


class _Piece(NamedTuple):
    end: int
    crc: int


class Wrapper(Source):
    """A source that reads `inner` from byte `start` on, and is read as that likes to be."""

    def __init__(self, inner: Source, start: int, size: int) -> None:
        self._inner, self._start = inner, start
        self.name, self.size = inner.name, size
        self.read_like(inner)

    def prepare(self, nbytes: int) -> None:
        self._inner.prepare(nbytes)
        self.read_like(self._inner)

    def read_into(self, buffers: list[memoryview], position: int) -> None:
        self._inner.read_into(buffers, self._start + position)

    def mapping(self) -> tuple[Mapper, int] | None:
        found = self._inner.mapping()
        return found and (found[0], found[1] + self._start)

    def require_unchanged(self) -> None:
        self._inner.require_unchanged()


class Checked(Wrapper):
    """A whole file, and those of its ranges that have a CRC."""

    def __init__(self, file: Source) -> None:
        super().__init__(file, 0, file.size)
        self.unchecked = file
        self._ranges: list[Range] = []
        self._waiting: dict[int, set[_Piece]] = {}  # By their start, which no prefix has reached.
        self._lock = threading.Lock()

    def expect(self, expected: Range) -> None:
        with self._lock:
            bisect.insort(self._ranges, expected, key=lambda each: each.start)

    def read_into(self, buffers: list[memoryview], position: int) -> None:
        super().read_into(buffers.copy(), position)
        ends = [position]
        for buffer in buffers:
            ends.append(ends[-1] + len(buffer))
        with self._lock:
            first = bisect.bisect_right(self._ranges, position, key=lambda each: each.end)
            last = bisect.bisect_left(self._ranges, ends[-1], key=lambda each: each.start)
            touched = self._ranges[first:last]
        for each in touched:
            if each.is_sound is None:
                start, end, crc = max(each.start, position), min(each.end, ends[-1]), 0
                for data in _between(buffers, ends, start, end):
                    crc = crc32(data, crc)
                self._add(each, start, _Piece(end, crc))
                if each.is_sound is None and each.nbytes_read >= each.end - each.start:
                    self._reread(each)
            if each.is_sound is False:
                self.require_unchanged()
                raise each.damaged()

    def _reread(self, whole: Range) -> None:
        whole.nbytes_read = crc = 0  # No other thread need do so too.
        for start in range(whole.start, whole.end, _REREAD_BYTES):
            workers.leave_if_stopped()
            crc = crc32(self.unchecked.read(start, min(_REREAD_BYTES, whole.end - start)), crc)
        whole.is_sound = crc == whole.crc

    def _add(self, whole: Range, start: int, piece: _Piece) -> None:
        with self._lock:
            whole.nbytes_read += piece.end - start
            if start != whole.start and start not in whole.prefixes:
                self._waiting.setdefault(start, set()).add(piece)
                if len(self._waiting) > _MOST_WAITING:
                    del self._waiting[next(iter(self._waiting))]
                return
            self._extend(whole, [(start, piece)])

    def _extend(self, whole: Range, ready: list[tuple[int, _Piece]]) -> None:
        """Add pieces whose prefix is known, and then those that were waiting for them."""
        while ready:
            start, (end, crc) = ready.pop()
            if start != whole.start:
                crc ^= _times(whole.prefixes[start], _shift(end - start))
            if end == whole.end:
                whole.is_sound = crc == whole.crc
                whole.prefixes.clear()
                return
            whole.prefixes[end] = crc
            ready += [(end, later) for later in self._waiting.pop(end, ())]


def _between(
    buffers: list[memoryview], ends: list[int], start: int, end: int
) -> Iterator[memoryview]:
    """Give the bytes from `start` to `end`, of buffers that lie between the positions `ends`."""
    for number in range(bisect.bisect_right(ends, start) - 1, bisect.bisect_left(ends, end)):
        yield buffers[number][max(start - ends[number], 0) : end - ends[number]]


@functools.lru_cache(1024)
def _shift(nbytes: int) -> int:
    """Return the factor by which `nbytes` more bytes change the CRC of those before them."""
    if nbytes < 2:
        return _ONE >> 8 * nbytes
    half = _shift(nbytes // 2)
    return _times(_times(half, half), _shift(nbytes % 2))


def _times(first: int, second: int) -> int:
    """Multiply two polynomials, modulo that of CRC-32."""
    product = 0
    for power in range(32):
        if first & _ONE >> power:
            product ^= second
        second = second >> 1 ^ (_POLYNOMIAL if second & 1 else 0)
    return product
