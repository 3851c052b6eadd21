"""Files in memory that have no name, each holding many shared allocations.

The system frees an arena when the last process lets go of it, however that process ends. Only its
maker hands ranges out, and none twice: it cannot know when the others have finished with one.
"""

from __future__ import annotations

import ctypes
import errno
import mmap
import multiprocessing
import os
import sys
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from storage_core._base.fork import after_fork
from storage_core._base.locks import new_lock
from storage_core._base.sizes import MIB, aligned, format_bytes
from storage_core._interop.external import External, wrap_external
from storage_core._memory.allocation import Allocation
from storage_core._memory.view import BYTE
from storage_core._placement.devices import host_context
from storage_core.errors import BackendError, DeviceUnavailableError, OutOfMemoryError

# Pages that were never reserved cost nothing.
_SMALLEST = 64 * MIB
_MAP_FIXED = 0x10


class Arena:
    """One mapped file, whose `key` is the same in every process. It owns `descriptor`.

    Without `keep`, it closes that at once. The memory then works as ever, but cannot be sent on.
    """

    def __init__(self, key: bytes, descriptor: int, size: int, *, keep: bool) -> None:
        self._close = weakref.finalize(self, os.close, descriptor)
        self._close.atexit = False
        self.key = key
        self.descriptor = descriptor
        self.size = size
        self.used = 0
        self.can_be_sent = keep
        self.memory = mmap.mmap(descriptor, size) if keep else _map_untracked(descriptor, size)
        if not keep:
            self._close()
        self._allocations: weakref.WeakValueDictionary[int, Allocation]
        self._allocations = weakref.WeakValueDictionary()

    def allocation(self, start: int, nbytes: int) -> Allocation:
        """Return this process's one allocation on a range, so that its views share guards."""
        context = host_context()
        with _lock:
            allocation = self._allocations.get(start)
            if allocation is None:
                view = memoryview(self.memory)[start : start + nbytes]
                external = External(context, view, BYTE, (nbytes,), None, False, self, 0)
                allocation = self._allocations[start] = wrap_external(external)[0].allocation
                _homes[allocation] = Home(self, start)
            return allocation

    def discard(self, start: int, nbytes: int) -> None:
        """Give the whole pages of a range back to the system."""
        first, end = start + -start % mmap.PAGESIZE, start + nbytes
        if (length := end - end % mmap.PAGESIZE - first) > 0:
            self.memory.madvise(mmap.MADV_REMOVE, first, length)


class Home(NamedTuple):
    """Where a shared allocation starts."""

    arena: Arena
    start: int


_lock = new_lock()
_mapped: weakref.WeakValueDictionary[bytes, Arena] = weakref.WeakValueDictionary()
_made_here: weakref.WeakValueDictionary[bytes, Arena] = weakref.WeakValueDictionary()
_kept: list[Arena] = []
_homes: weakref.WeakKeyDictionary[Allocation, Home] = weakref.WeakKeyDictionary()


def home_of(allocation: Allocation) -> Home | None:
    """Return where an allocation is, or None if it is not shared."""
    return _homes.get(allocation)


def mapped(key: bytes) -> Arena | None:
    return _mapped.get(key)


def attach(key: bytes, descriptor: int, size: int, *, keep: bool = True) -> Arena:
    """Take over the descriptor of an arena, which this process may have mapped already."""
    with _lock, typed_errors(size):
        return _mapped.setdefault(key, Arena(key, descriptor, size, keep=keep))


@contextmanager
def reserve(nbytes: int) -> Iterator[Home]:
    """Give a new range to a `with` block that fills it. If that fails, the pages are freed."""
    if sys.platform != "linux":
        raise DeviceUnavailableError(
            f"Shared memory needs Linux, and this is {sys.platform}. "
            "Send the objects as they are: multiprocessing copies them."
        )
    total = host_context().info.total_bytes or sys.maxsize
    if nbytes > total:
        raise OutOfMemoryError(
            f"Cannot share {format_bytes(nbytes)}: the host has {format_bytes(total)} in all."
        )
    # If the host is full, this empties our caches and tries again.
    home = host_context().call(_commit, nbytes)
    try:
        yield home
    except BaseException:
        home.arena.discard(home.start, nbytes)
        raise


def _commit(nbytes: int) -> Home:
    """Take a new range, and the pages behind it."""
    with _lock, typed_errors(nbytes):
        roomy = (arena for arena in _made_here.values() if arena.size - arena.used >= nbytes)
        arena = next(roomy, None) or _create(nbytes)
        start = arena.used
        arena.used += aligned(nbytes)
    try:
        # Otherwise a lack of memory would be a signal, at the first write to some page.
        with typed_errors(nbytes):
            os.posix_fallocate(arena.descriptor, start, nbytes)
    except BaseException:
        arena.discard(start, nbytes)
        raise
    return Home(arena, start)


@contextmanager
def typed_errors(nbytes: int) -> Iterator[None]:
    """Turn the system's refusals into our errors."""
    try:
        yield
    except OSError as error:
        failure = f"Cannot share {format_bytes(nbytes)}: {error.strerror or error}."
        if error.errno in (errno.ENOMEM, errno.ENOSPC, errno.EFBIG):
            raise OutOfMemoryError(f"{failure} Drop some storages.") from error
        advice = " Close some, or raise `ulimit -n`." if error.errno == errno.EMFILE else ""
        raise BackendError(failure + advice) from error


def _create(nbytes: int) -> Arena:
    # Arenas grow with their number, so that any amount of memory needs few descriptors.
    size = max(nbytes, _SMALLEST << min(len(_made_here) // 2, 10))
    descriptor = _nameless_file()
    try:
        os.ftruncate(descriptor, size)
    except BaseException:
        os.close(descriptor)
        raise
    arena = attach(os.urandom(16), descriptor, size)
    _made_here[arena.key] = arena
    if size == _SMALLEST and multiprocessing.parent_process():
        # A worker drops each result that it sends, and each would then need a new arena.
        _kept[:] = [arena]
    return arena


def _map_untracked(descriptor: int, size: int) -> mmap.mmap:
    """Map a file over a blank `mmap`, since before Python 3.13 one of a file keeps a descriptor."""
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    call = ctypes.CDLL(None, use_errno=True).mmap
    call.restype = ctypes.c_void_p
    call.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
    if call(address, size, access, flags, descriptor, 0) != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return memory


def _nameless_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("storage_core")
    # A Python that was built against an old C library lacks that call.
    with tempfile.TemporaryFile(dir="/dev/shm") as file:
        return os.dup(file.fileno())


@after_fork
def _leave_arenas_to_the_parent() -> None:
    global _made_here
    _made_here = weakref.WeakValueDictionary()
    _kept.clear()
