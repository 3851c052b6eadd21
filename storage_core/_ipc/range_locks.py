"""Tells which ranges of a file any process still needs, by Linux's open file description locks.

A holder has a read lock on each range that it needs. The system drops those when their description
is closed, however its process ends. Nobody takes a write lock, so nobody ever waits.
"""

from __future__ import annotations

import mmap
import os
import struct
from collections.abc import Iterator
from contextlib import suppress

with suppress(ImportError):  # Where it is missing, nothing is ever shared.
    import fcntl

_FLOCK = struct.Struct("hhqqi4x")
# Linux's numbers, which a Python that was built against an old C library does not name.
_F_OFD_GETLK, _F_OFD_SETLK = 36, 37


def new_holder(descriptor: int) -> int:
    """Open the same file again, with locks of its own and none yet."""
    return os.open(f"/proc/self/fd/{descriptor}", os.O_RDWR)


def hold(holder: int, start: int, nbytes: int) -> None:
    _control(holder, _F_OFD_SETLK, fcntl.F_RDLCK, start, nbytes)


def release(holder: int, start: int, nbytes: int) -> None:
    _control(holder, _F_OFD_SETLK, fcntl.F_UNLCK, start, nbytes)


def held_by_another(holder: int, start: int, nbytes: int) -> bool:
    return _control(holder, _F_OFD_GETLK, fcntl.F_WRLCK, start, nbytes) is not None


def free_pages(descriptor: int, start: int, nbytes: int) -> Iterator[range]:
    """Yield the runs of pages that a range touches and of which nobody holds a byte."""
    unknown = [_pages(start, nbytes)]
    while unknown:
        if pages := unknown.pop():
            # This query, unlike the other, also sees the descriptor's own locks.
            held = _control(descriptor, fcntl.F_GETLK, fcntl.F_WRLCK, pages.start, len(pages))
            if held is None:
                yield pages
            else:
                busy = _pages(held.start, len(held))
                unknown += range(pages.start, busy.start), range(busy.stop, pages.stop)


def _pages(start: int, nbytes: int) -> range:
    end = start + nbytes
    return range(start - start % mmap.PAGESIZE, end + -end % mmap.PAGESIZE)


def _control(descriptor: int, command: int, kind: int, start: int, nbytes: int) -> range | None:
    answer = fcntl.fcntl(descriptor, command, _FLOCK.pack(kind, os.SEEK_SET, start, nbytes, 0))
    kind, _, start, nbytes, _ = _FLOCK.unpack(answer)
    return None if kind == fcntl.F_UNLCK else range(start, start + nbytes)
