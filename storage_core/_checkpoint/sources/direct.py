"""Reads local files past the page cache, which Linux offers as `O_DIRECT`.

Whether to do so belongs to a load and not to a file, which several loads may share. So it is kept
in the context, which the load's threads inherit.
"""

from __future__ import annotations

import errno
import os
import random
import re
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from pathlib import Path

import numpy as np

from storage_core._base.sizes import MIB
from storage_core._copy import staging
from storage_core._memory.view import StridedView
from storage_core._placement.devices import host_context

with suppress(ImportError):  # Windows has none, and no direct reads.
    import resource

# Address, offset and length must be multiples of the disk's block, which divides this.
_BLOCK = 4096
_MOST_BOUNCE_BYTES = 4 * MIB
_ALWAYS_FITS_BYTES = 64 * MIB
# Unless it was asked for, a shorter read is left to the cache, which reads ahead.
_LEAST_BYTES = MIB // 4
_SAMPLES = 16
_AS_USUAL = nullcontext()


class _Choice:
    """Which reads of one load go past the cache: all, or the long ones of files not yet in it."""

    def __init__(self, is_asked_for: bool) -> None:
        self._is_asked_for = is_asked_for
        self._is_cached: dict[tuple[int, int], bool] = {}

    def takes(self, descriptor: int, nbytes: int) -> bool:
        if self._is_asked_for or nbytes < _LEAST_BYTES:
            return self._is_asked_for
        status = os.fstat(descriptor)
        if (file := (status.st_dev, status.st_ino)) not in self._is_cached:
            self._is_cached.setdefault(file, _is_cached(descriptor, status.st_size))
        return not self._is_cached[file]


choice: ContextVar[_Choice | None] = ContextVar("direct", default=None)


def chosen(
    direct: bool | None, nbytes: int, *results: Mapping[str, StridedView]
) -> AbstractContextManager[None]:
    """Apply a load's `direct` to its reads of `nbytes`, which fill the views in `results`."""
    if direct is None and nbytes > _ALWAYS_FITS_BYTES:
        views = [view for result in results for view in result.values()]
        nbytes += sum([view.nbytes for view in views if view.allocation.context.is_host])
        if nbytes > _free_bytes():
            return _choosing(_Choice(is_asked_for=False))
    return _choosing(_Choice(is_asked_for=True)) if direct else _AS_USUAL


def _free_bytes() -> int:
    free = host_context().info.total_bytes or sys.maxsize  # This knows a container's limit.
    with suppress(OSError):
        if found := re.search(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text()):
            free = min(free, int(found[1]) * 1024)
    return free


@contextmanager
def _choosing(chooser: _Choice) -> Iterator[None]:
    token = choice.set(chooser if hasattr(os, "O_DIRECT") else None)
    try:
        yield
    finally:
        choice.reset(token)


def read_into(descriptor: int, buffers: list[memoryview], position: int) -> int | None:
    """Return how many bytes were read, or None if they are to be read the usual way."""
    chooser, nbytes = choice.get(), sum(map(len, buffers))
    if chooser is None or not chooser.takes(descriptor, nbytes):
        return None
    # Bytes rarely lie alike in the file's blocks and in memory, so they pass through a buffer.
    size = min(staging.buffer_size(nbytes + 3 * _BLOCK), staging.chunk_bytes(), _MOST_BOUNCE_BYTES)
    if (scratch := staging.spare_scratch(host_context(), size)) is None:
        return None
    with scratch as view:
        try:
            # The same file even if its name has gone to another, with flags of its own.
            uncached = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY | os.O_DIRECT)
        except OSError:
            return None
        try:
            return _bounce(uncached, view.memory(), deque(buffers), position, nbytes) or None
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            return None
        finally:
            os.close(uncached)


def _bounce(
    descriptor: int, memory: memoryview, unfilled: deque[memoryview], position: int, nbytes: int
) -> int:
    buffer = np.frombuffer(memory, np.uint8)
    buffer = buffer[-buffer.ctypes.data % _BLOCK :]
    buffer, done = buffer[: len(buffer) // _BLOCK * _BLOCK], 0
    while unfilled:
        skipped = (position + done) % _BLOCK
        end = skipped + nbytes - done
        blocks = buffer[: end + -end % _BLOCK]
        count = os.preadv(descriptor, [blocks.data], position + done - skipped)
        arrived = blocks[skipped : min(count, end)]
        if not len(arrived):
            break
        done += len(arrived)
        while len(arrived):
            target = unfilled.popleft()
            count = min(len(target), len(arrived))
            np.frombuffer(target, np.uint8, count)[:] = arrived[:count]  # Without the GIL.
            arrived = arrived[count:]
            if count < len(target):
                unfilled.appendleft(target[count:])
    return done


def _is_cached(descriptor: int, size: int) -> bool:
    """Try a few bytes without waiting. That caches them, so each load must try others."""
    found, places = 0, random.SystemRandom()
    for _ in range(_SAMPLES):
        with suppress(OSError):
            place, before = places.randrange(size or 1), resource.getrusage(resource.RUSAGE_THREAD)
            count = os.preadv(descriptor, [bytearray(1)], place, getattr(os, "RWF_NOWAIT", 0))
            # A fast disk can answer before the call gives up.
            if resource.getrusage(resource.RUSAGE_THREAD).ru_inblock == before.ru_inblock:
                found += count
    return found > _SAMPLES * 3 // 4
