"""Files in memory that have no name, each holding many shared allocations.

Each process holds a lock on the ranges that it has, and the maker also on those that it has yet to
hand out. No range is handed out twice, and a sender keeps one until its receiver holds it. So a
page that nobody holds is dead for good, and whoever sees that gives it back to the system.
"""

from __future__ import annotations

import errno
import mmap
import multiprocessing
import os
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from storage_core._api import stats
from storage_core._base.fork import after_fork
from storage_core._base.maps import map_file
from storage_core._base.sizes import MIB, aligned, format_bytes
from storage_core._interop.external import External, wrap_external
from storage_core._ipc import range_locks
from storage_core._memory.allocation import Allocation
from storage_core._memory.view import BYTE
from storage_core._placement.devices import host_context
from storage_core.errors import BackendError, DeviceUnavailableError, OutOfMemoryError

# Pages that were never reserved cost nothing.
_SMALLEST = 64 * MIB
_SWEEP_SECONDS = 1.0
# A fork goes ahead after this, in case the thread that has the lock is waiting for the fork.
_FORK_WAIT_SECONDS = 0.05
# Received arenas leave so many descriptors to the program, or a quarter of a low limit.
_SPARE_DESCRIPTORS = 64


class Arena:
    """One mapped file, whose `key` is the same in every process.

    Attributes:
        descriptor: This process's holder of ranges. None if descriptors were short: the map itself
            then holds what `source` held, for as long as it lasts, and nothing can be sent on.
        claims: How many live allocations there are on each range, by start and length.
        pid: The process that may release ranges through `descriptor`.
    """

    def __init__(self, key: bytes, source: int, size: int, *, keep: bool) -> None:
        self.key, self.size, self.used, self.pid = key, size, 0, os.getpid()
        self.claims: dict[tuple[int, int], int] = {}
        self._allocations: weakref.WeakValueDictionary[int, Allocation]
        self._allocations = weakref.WeakValueDictionary()
        self.descriptor = None
        if not keep:
            self.memory = map_file(source, 0, size, shared=True)
            return
        self.descriptor = range_locks.new_holder(source)
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        # A map keeps the locks of its descriptor alive, in a forked child too, so this has none.
        lockless = range_locks.new_holder(source)
        try:
            self._map = mmap.mmap(lockless, size)
        finally:
            os.close(lockless)
        self.memory = memoryview(self._map)

    def allocation(self, start: int, nbytes: int, *, is_new: bool = False) -> Allocation | None:
        """Return this process's one allocation on a range, so that its views share guards.

        None means that the range is dead: it had no holder left.
        """
        context, room = host_context(), aligned(nbytes)
        with _lock:
            allocation = self._allocations.get(start)
            if allocation is None:
                claim = _Claim(self, start, room)
                if self.descriptor is not None:
                    range_locks.hold(self.descriptor, start, room)
                    if not (is_new or range_locks.held_by_another(self.descriptor, start, room)):
                        return None
                view = self.memory[start : start + nbytes]
                external = External(context, view, BYTE, (nbytes,), None, False, claim, 0)
                allocation = self._allocations[start] = wrap_external(external)[0].allocation
                _homes[allocation] = Home(self, start, nbytes)
        _start_sweeper()
        return allocation

    def release(self, start: int, nbytes: int) -> None:
        """Stop holding a range, and free it unless another process still does."""
        if self.descriptor is not None and self.pid == os.getpid():
            range_locks.release(self.descriptor, start, nbytes)
            self.reclaim(start, nbytes)

    def reclaim(self, start: int, nbytes: int) -> None:
        if self.descriptor is not None:
            for pages in range_locks.free_pages(self.descriptor, start, nbytes):
                self._map.madvise(mmap.MADV_REMOVE, pages.start, len(pages))

    def nbytes(self) -> int:
        """Count the memory behind the file, whichever process needs it."""
        if self.descriptor is None:
            return sum(nbytes for _, nbytes in self.claims.copy())
        return os.fstat(self.descriptor).st_blocks * 512


class _Claim:
    """The owner of an allocation's memory. The next may be made before this one is finalized."""

    def __init__(self, arena: Arena, start: int, nbytes: int) -> None:
        self._arena, self._range = arena, (start, nbytes)
        arena.claims.setdefault(self._range, 0)
        arena.claims[self._range] += 1

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # At exit, and in a child's first moments, a thread that is gone may have the lock.
        if is_finalizing() or self._arena.pid != os.getpid():
            return
        with _lock:
            claims = self._arena.claims
            claims[self._range] -= 1
            if not claims[self._range]:
                del claims[self._range]
                self._arena.release(*self._range)


class _Fork(threading.local):
    """What a thread has prepared for the fork that it is making."""

    def __init__(self) -> None:
        self.holders: dict[Arena, int] = {}
        self.has_lock = False


class Home(NamedTuple):
    """Where a shared allocation is."""

    arena: Arena
    start: int
    nbytes: int


_lock = threading.RLock()  # Unlike the core's own locks, this can be taken with a timeout.
_all: weakref.WeakSet[Arena] = weakref.WeakSet()
_mapped: weakref.WeakValueDictionary[bytes, Arena] = weakref.WeakValueDictionary()
_made_here: weakref.WeakValueDictionary[bytes, Arena] = weakref.WeakValueDictionary()
_kept: list[Arena] = []
_homes: weakref.WeakKeyDictionary[Allocation, Home] = weakref.WeakKeyDictionary()
_is_sweeping = False
_fork = _Fork()


def home_of(allocation: Allocation) -> Home | None:
    """Return where an allocation is, or None if it is not shared."""
    return _homes.get(allocation)


def mapped(key: bytes) -> Arena | None:
    return _mapped.get(key)


def _has_descriptors_to_spare() -> bool:
    """Say whether one more arena may keep its own. A fork needs another for each, for a moment."""
    try:
        in_use = len(os.listdir("/proc/self/fd"))
    except OSError:  # Even that takes one.
        return False
    limit = os.sysconf("SC_OPEN_MAX")
    return in_use + len(_mapped) < limit - min(_SPARE_DESCRIPTORS, limit // 4)


def attach(key: bytes, source: int, size: int, *, is_new: bool = False) -> Arena:
    """Map an arena, unless this process has already. `source` stays the caller's to close."""
    with _lock, typed_errors(size):
        arena = _mapped.get(key)
        if arena is None:
            keep = is_new or _has_descriptors_to_spare()
            arena = Arena(key, source, size, keep=keep)
            _all.add(arena)
            if keep:
                _mapped[key] = arena
        return arena


def sweep() -> int:
    """Free what processes held when they ended. Return the bytes that are left in our arenas."""
    with _lock:
        arenas = list(_all)
    for arena in arenas:
        arena.reclaim(0, arena.size)
    return sum(arena.nbytes() for arena in arenas)


def _start_sweeper() -> None:
    global _is_sweeping
    if not _is_sweeping:
        _is_sweeping = True
        try:
            threading.Thread(target=_sweep_on, name="storage_core sweeps", daemon=True).start()
        except RuntimeError:  # Python is exiting, or has no thread to spare just now.
            _is_sweeping = False


def _sweep_on() -> None:
    """Sweep while there are arenas, for no more than a hundredth of the time."""
    global _is_sweeping
    spent = 0.0
    while True:
        time.sleep(max(_SWEEP_SECONDS, 100 * spent))
        with _lock:
            if not _all:
                _is_sweeping = False
                return
        began = time.thread_time()
        sweep()
        spent = time.thread_time() - began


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
        home.arena.release(home.start, nbytes)
        raise


def _commit(nbytes: int) -> Home:
    """Take a new range, and the pages behind it."""
    with _lock, typed_errors(nbytes):
        roomy = (arena for arena in _made_here.values() if arena.size - arena.used >= nbytes)
        arena = next(roomy, None) or _create(nbytes)
        start = arena.used
        arena.used += aligned(nbytes)
    assert arena.descriptor is not None
    try:
        # Otherwise a lack of memory would be a signal, at the first write to some page.
        with typed_errors(nbytes):
            os.posix_fallocate(arena.descriptor, start, nbytes)
    except BaseException:
        arena.release(start, nbytes)
        raise
    return Home(arena, start, nbytes)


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
    # Arenas grow as they fill and with their number, so that few descriptors serve any amount.
    largest = max((arena.size for arena in _made_here.values()), default=0)
    size = max(nbytes, min(2 * largest, 1024 * MIB), _SMALLEST << min(len(_made_here) // 2, 10))
    size += -size % mmap.PAGESIZE
    descriptor = _nameless_file()
    try:
        os.ftruncate(descriptor, size)
        arena = attach(os.urandom(16), descriptor, size, is_new=True)
    finally:
        os.close(descriptor)
    assert arena.descriptor is not None
    range_locks.hold(arena.descriptor, 0, size)
    _made_here[arena.key] = arena
    if multiprocessing.parent_process():
        # A worker drops each result that it sends, and each would then need a new arena.
        _kept[:] = [arena]
    return arena


def _nameless_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("storage_core")
    # A Python that was built against an old C library lacks that call.
    with tempfile.TemporaryFile(dir="/dev/shm") as file:
        return os.dup(file.fileno())


def _hold_for_child() -> None:
    """Hold the child's ranges before it exists, since the parent may drop them at once."""
    _fork.has_lock = _lock.acquire(timeout=_FORK_WAIT_SECONDS)
    for reference in _mapped.valuerefs():
        if (arena := reference()) and arena.descriptor is not None and arena.pid:
            try:
                holder = _fork.holders[arena] = range_locks.new_holder(arena.descriptor)
                for start, nbytes in arena.claims.copy():
                    range_locks.hold(holder, start, nbytes)
            except OSError:
                arena.pid = 0  # The two will share one holder, so neither may release a range.


def _close_holders_for_child() -> None:
    while _fork.holders:
        os.close(_fork.holders.popitem()[1])


def _resume_in_parent() -> None:
    try:
        _close_holders_for_child()
    finally:
        if _fork.has_lock:
            _lock.release()


@after_fork
def _leave_arenas_to_the_parent() -> None:
    global _lock, _made_here, _is_sweeping
    _lock = threading.RLock()
    for arena, holder in _fork.holders.items():
        if arena.descriptor is not None and arena.pid:
            os.dup2(holder, arena.descriptor, inheritable=False)
            arena.pid = os.getpid()
    _close_holders_for_child()
    _made_here, _is_sweeping = weakref.WeakValueDictionary(), False
    _kept.clear()


stats.count_shared_bytes = sweep
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_hold_for_child, after_in_parent=_resume_in_parent)
