"""Many readers or one writer for each byte, between the threads of this process.

An operation takes all its guards at once or none, so operations never deadlock among themselves.
Only a user's `with` block can hold one guard while waiting for another, and the wait that would
complete such a cycle raises.
"""

from __future__ import annotations

import itertools
import sys
import threading
import time
from contextlib import suppress
from queue import Empty, SimpleQueue

from storage_core._base import fork
from storage_core._base.locks import new_lock
from storage_core._device.streams import StreamState
from storage_core._memory.allocation import Allocation
from storage_core._memory.view import StridedView, ranges_overlap
from storage_core.errors import BorrowError

# How long a reader lets a waiting writer go first. Without this, readers could starve the writer,
# and without a bound, the order of the queue alone could cause a deadlock.
_YIELD_SECONDS = 0.1
# On Windows, Ctrl-C is noticed only between waits.
_LONGEST_WAIT_SECONDS = 0.1 if sys.platform == "win32" else 3600

_lock = new_lock()
_waiting: dict[int, GuardSet] = {}  # By thread.
_numbers = itertools.count()
# In a forked child, the threads that were numbered before the fork are gone, except one.
_first_new_thread = _forking_thread = 0


class _Thread(threading.local):
    """Numbers the threads. The system's own identifiers pass from ended threads to new ones."""

    def __init__(self) -> None:
        self.number = next(_numbers)


_this_thread = _Thread()


class GuardSet:
    """The guards of one operation, which belong to the thread that takes them.

    Attributes:
        views: The views to read, followed by those to write.
        is_users: Whether a user's `with` block holds it, which may last for any time.
        stream: Where the holder may queue work on those views at any moment, as in `native`.
        wakeup: While it waits, how it is told that its turn has come.
        yields_until: While it waits, when it stops letting writers go first.
    """

    __slots__ = (
        "is_held",
        "is_users",
        "reads",
        "stream",
        "thread",
        "views",
        "wakeup",
        "writes",
        "yields_until",
    )

    thread: int
    yields_until: float

    def __init__(self, reads: tuple[StridedView, ...], writes: tuple[StridedView, ...]) -> None:
        self.reads = reads
        self.writes = writes
        self.views = reads + writes
        self.is_held = self.is_users = False
        self.stream: StreamState | None = None
        self.wakeup: SimpleQueue[None] | None = None

    def acquire(self, timeout: float | None) -> None:
        """Take the guards. Call `release` afterwards even if this raises."""
        self.thread = _this_thread.number
        lock = _lock
        try:
            lock.acquire()
            for view in self.views:
                if view.allocation.guards:
                    break
            else:
                self.is_held = True
                alone = (self,)
                for view in self.views:
                    view.allocation.guards = alone
                return
        finally:
            try:
                lock.release()
            except RuntimeError:  # Ctrl-C ended the wait for the lock.
                pass
        self._acquire_among_others(timeout)

    def release(self) -> None:
        """Give up the guards or the wait. A second call finishes one that was interrupted."""
        self.is_held = False
        lock = _lock
        try:
            lock.acquire()
            self.is_held = False  # Again: it may just have been handed the guards it waited for.
            for view in self.views:
                allocation = view.allocation
                guards = allocation.guards
                if len(guards) == 1 and guards[0] is self:
                    allocation.guards = ()
                elif guards:
                    _hand_over(allocation)
        finally:
            try:
                lock.release()
            except RuntimeError:  # Ctrl-C ended the wait for the lock.
                pass

    def _acquire_among_others(self, timeout: float | None) -> None:
        now = time.monotonic()
        deadline = (
            float("inf") if timeout is None else now + min(float(timeout), threading.TIMEOUT_MAX)
        )
        self.yields_until = min(now + _YIELD_SECONDS, deadline)
        try:
            with _lock:
                wakeup = self.wakeup = SimpleQueue()
                for view in self.views:
                    if self not in view.allocation.guards:
                        view.allocation.guards += (self,)
            while True:
                with _lock:
                    if self.is_held or self.may_go():
                        self.is_held = True
                        return
                    now = time.monotonic()
                    self._refuse_if_hopeless(timeout if now >= deadline else None)
                    _waiting[self.thread] = self
                until = self.yields_until if now < self.yields_until else deadline
                with suppress(Empty):
                    wakeup.get(timeout=min(max(until - now, 0), _LONGEST_WAIT_SECONDS))
        finally:
            self.wakeup = None
            _waiting.pop(self.thread, None)

    def is_this_threads(self) -> bool:
        return self.thread == _this_thread.number

    def may_go(self) -> bool:
        """Say whether no guard excludes this one, and no waiting writer should go first."""
        if self._blockers():
            return False
        if time.monotonic() >= self.yields_until:
            return True
        for view in self.reads:
            for other in view.allocation.guards:
                if other is self:
                    break  # The rest came later.
                is_waiting = other.wakeup is not None and not other.is_held and _is_alive(other)
                # Do not yield to a writer that is waiting for this very thread.
                if is_waiting and _touches(view, other.writes) and not self._holds_up(other):
                    return False
        return True

    def _blockers(self) -> list[tuple[StridedView, bool, GuardSet]]:
        """List each wanted view, whether it is to be written, and a holder that excludes it."""
        found = []
        for position, view in enumerate(self.views):
            write = position >= len(self.reads)
            for other in view.allocation.guards:
                if other is self or not other.is_held or not _is_alive(other):
                    continue
                if other.thread == self.thread:
                    excluded = write and _only_reads(other, view)
                else:
                    excluded = _touches(view, other.views if write else other.writes)
                if excluded:
                    found.append((view, write, other))
        return found

    def _refuse_if_hopeless(self, expired_timeout: float | None) -> None:
        for view, write, other in self._blockers():
            if other.thread == self.thread:
                reason = "this thread holds a read guard there. Leave it first."
            elif other.thread in _waiting and self._holds_up(_waiting[other.thread]):
                reason = (
                    "the thread that holds them is waiting for this one. "
                    "Take guards in the same order in every thread."
                )
            elif expired_timeout is not None:
                reason = f"another thread still holds them after {expired_timeout} s."
            else:
                continue
            verb = "write" if write else "read"
            raise BorrowError(f"Cannot {verb} bytes {view.low} to {view.high}: {reason}")

    def _holds_up(self, waiter: GuardSet) -> bool:
        """Say whether `waiter` waits for this thread, directly or through other threads."""
        seen, frontier = {waiter.thread}, [waiter]
        while frontier:
            blocked = frontier.pop()
            for _, _, holder in [] if blocked.is_held else blocked._blockers():
                if holder.thread == self.thread:
                    return True
                if holder.thread not in seen and holder.thread in _waiting:
                    seen.add(holder.thread)
                    frontier.append(_waiting[holder.thread])
        return False


def _hand_over(allocation: Allocation) -> None:
    """Forget released guards, and give their bytes to the waiters that can now go, in order."""
    allocation.guards = tuple(
        [g for g in allocation.guards if (g.is_held or g.wakeup is not None) and _is_alive(g)]
    )
    for waiter in allocation.guards:
        wakeup = waiter.wakeup
        if wakeup is not None and not waiter.is_held and waiter.may_go():
            wakeup.put(None)
            waiter.is_held = True


def _touches(view: StridedView, others: tuple[StridedView, ...]) -> bool:
    return any([ranges_overlap(view, other) for other in others])  # noqa: C419


def _only_reads(holder: GuardSet, view: StridedView) -> bool:
    """Say whether `holder` reads a byte of `view` that it does not also write."""
    for read in holder.reads:
        if ranges_overlap(read, view):
            low, high = max(read.low, view.low), min(read.high, view.high)
            written = [(w.low, w.high) for w in holder.writes if w.allocation is view.allocation]
            for start, end in sorted(written):
                if start <= low:
                    low = max(low, end)
            if low < high:
                return True
    return False


def _is_alive(guards: GuardSet) -> bool:
    return guards.thread >= _first_new_thread or guards.thread == _forking_thread


@fork.after_fork
def _forget_other_threads() -> None:
    global _first_new_thread, _forking_thread
    _first_new_thread, _forking_thread = next(_numbers), _this_thread.number
    _waiting.clear()
