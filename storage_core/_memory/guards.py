"""Many readers or one writer for each byte, between the threads and tasks of this process.

An operation takes all its guards at once or none, so operations never deadlock among themselves.
Only a user's `with` block can hold one guard while waiting for another, and the wait that would
complete such a cycle raises.
"""

from __future__ import annotations

import itertools
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TypeVar

from storage_core._base import cython, fork
from storage_core._base.locks import lock, may_wait
from storage_core._device.context import DeviceContext
from storage_core._device.streams import StreamState
from storage_core._memory.allocation import Allocation, without_memory
from storage_core._memory.view import BYTE, StridedView, flat_view, ranges_overlap
from storage_core.errors import BorrowError

T = TypeVar("T")

# A reader lets a waiting writer go first for this long, or for as long as that has waited already.
# Without a bound, the order of the queue alone could cause a deadlock.
_YIELD_SECONDS = 0.1

_waiting: dict[int, GuardSet] = {}  # By thread.
_numbers = itertools.count()
# In a forked child, the threads that were numbered before the fork are gone, except one.
_first_new_thread = _forking_thread = 0
_local = threading.local()
_last_state = _last_number = 0  # Compiled code keeps the last answer, since `_local` is slow.


def _this_thread() -> int:
    """Number the threads. The system's own identifiers pass from ended threads to new ones."""
    global _last_state, _last_number
    state = PyThreadState_GetID(PyThreadState_Get()) if cython.compiled else 0  # type: ignore[name-defined]  # noqa: F821
    if state and state == _last_state:
        return _last_number
    try:
        number: int = _local.number
    except AttributeError:
        number = vars(_local).setdefault("number", next(_numbers))
    if state:
        _last_state, _last_number = state, number
    return number


@cython.freelist(8)
@cython.cclass
class GuardSet:
    """The guards of one operation, which belong to the thread that takes them.

    Attributes:
        views: The views to read, followed by those to write.
        is_users: Whether a user's `with` block holds it, which may last for any time.
        task: The asyncio task of that block, if it is in one.
        is_optional: Whether its thread can do without it, and so gives way in a deadlock.
        leases: What keeps the owners of adopted memory alive meanwhile.
        stream: Where the holder may queue work on those views at any moment, as in `native`.
        wakeup: While it waits, how it is told that its turn has come.
        since: When it began to wait, and `yields_until` when it stops letting writers go first.
    """

    __slots__ = (
        "is_held",
        "is_optional",
        "is_users",
        "leases",
        "reads",
        "since",
        "stream",
        "task",
        "thread",
        "views",
        "wakeup",
        "writes",
        "yields_until",
    )

    thread: int
    since: float
    yields_until: float

    def __init__(self, reads: tuple[StridedView, ...], writes: tuple[StridedView, ...]) -> None:
        self.reads = reads
        self.writes = writes
        self.views = reads + writes
        self.is_held = self.is_users = self.is_optional = False
        self.task: object = None
        self.leases: tuple[object, ...] = ()
        self.stream: StreamState | None = None
        self.wakeup: SimpleQueue[None] | None = None

    def acquire(self, timeout: float | None) -> None:
        """Take the guards. Call `release` afterwards even if this raises."""
        self.thread = _this_thread()
        try:
            lock.acquire()
            if self._take_if_alone():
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
        try:
            lock.acquire()
            self.is_held = False  # Again: it may just have been handed the guards it waited for.
            self._leave()
        finally:
            try:
                lock.release()
            except RuntimeError:  # Ctrl-C ended the wait for the lock.
                pass

    def _take_if_alone(self) -> bool:
        for view in self.views:
            if view.allocation.guards:
                return False
        self.is_held, alone = True, (self,)
        for view in self.views:
            view.allocation.guards = alone
        return True

    def _join_queues(self) -> None:
        for view in self.views:
            if self not in view.allocation.guards:
                view.allocation.guards += (self,)

    def _leave(self) -> None:
        for view in self.views:
            allocation = view.allocation
            guards = allocation.guards
            if len(guards) == 1 and guards[0] is self:
                allocation.guards = ()
            elif guards:
                _hand_over(allocation)

    def _acquire_among_others(self, timeout: float | None) -> None:
        now = time.monotonic()
        deadline = (
            float("inf") if timeout is None else now + min(float(timeout), threading.TIMEOUT_MAX)
        )
        self.since = self.yields_until = now
        can_wait, task = may_wait(), current_task()
        # Ctrl-C may be noticed only between waits, and so may a deadlock that this one should end.
        is_watchful = self.is_optional or threading.get_ident() == threading.main_thread().ident
        longest = _YIELD_SECONDS if is_watchful else 3600
        try:
            with lock:
                if can_wait and (writers := self._waiting_writers()):
                    patience = max(_YIELD_SECONDS, now - min([other.since for other in writers]))
                    self.yields_until = min(now + patience, deadline)
                wakeup = self.wakeup = SimpleQueue()
                self._join_queues()
            while True:
                with lock:
                    self._refuse_if_held_here(task)
                    if self.is_held or self.may_go():
                        self.is_held = True
                        return
                    now = time.monotonic()
                    self._refuse_if_hopeless(timeout if now >= deadline else None, can_wait)
                    _waiting[self.thread] = self
                until = self.yields_until if now < self.yields_until else deadline
                with suppress(Empty):
                    wakeup.get(timeout=min(max(until - now, 0), longest))
        finally:
            self.wakeup = None
            _waiting.pop(self.thread, None)

    def is_this_threads(self) -> bool:
        return self.thread == _this_thread()

    def may_go(self) -> bool:
        """Say whether no guard excludes this one, and no waiting writer should go first."""
        if self._blockers():
            return False
        return time.monotonic() >= self.yields_until or not self._waiting_writers()

    def _waiting_writers(self) -> list[GuardSet]:
        """List those that came earlier, unless they are waiting for this very thread."""
        found = []
        for view in self.reads:
            for other in view.allocation.guards:
                if other is self:
                    break
                is_waiting = other.wakeup is not None and not other.is_held and _is_alive(other)
                if is_waiting and _touches(view, other.writes) and not self._holds_up(other):
                    found.append(other)
        return found

    def _blockers(self) -> list[tuple[StridedView, bool, GuardSet]]:
        return [conflict for conflict in self._conflicts() if conflict[2].thread != self.thread]

    def _conflicts(self) -> list[tuple[StridedView, bool, GuardSet]]:
        """List each wanted view, whether it is to be written, and a holder of its bytes."""
        found = []
        for position, view in enumerate(self.views):
            write = position >= len(self.reads)
            for other in view.allocation.guards:
                is_rival = other is not self and other.is_held and _is_alive(other)
                if is_rival and _touches(view, other.views if write else other.writes):
                    found.append((view, write, other))
        return found

    def _refuse_if_held_here(self, task: object) -> None:
        """A thread passes its own guards, unless it would write what it or another task needs."""
        for view, write, other in self._conflicts():
            if other.thread != self.thread:
                continue
            if other.task is not None and other.task is not task:
                raise _refusal(view, write, "another task holds them, and waiting would stop it.")
            if write and _only_reads(other, view):
                raise _refusal(view, write, "this thread holds a read guard there. Leave it first.")

    def _refuse_if_hopeless(self, expired_timeout: float | None, can_wait: bool) -> None:
        for view, write, other in self._blockers():
            if other.thread in _waiting and self._holds_up(_waiting[other.thread]):
                reason = (
                    "the thread that holds them is waiting for this one. "
                    "Take guards in the same order in every thread."
                )
            elif expired_timeout is not None:
                reason = f"another thread still holds them after {expired_timeout} s."
            elif not can_wait:
                reason = "another thread holds them, and this finalizer cannot wait just now."
            else:
                continue
            raise _refusal(view, write, reason)

    def _holds_up(self, waiter: GuardSet) -> bool:
        """Say whether `waiter` waits for this thread, directly or through other threads."""
        seen, frontier = {waiter.thread}, [waiter]
        while frontier:
            blocked = frontier.pop()
            gives_way = blocked.is_optional and not self.is_optional
            for _, _, holder in [] if blocked.is_held or gives_way else blocked._blockers():
                if holder.thread == self.thread:
                    return True
                if holder.thread not in seen and holder.thread in _waiting:
                    seen.add(holder.thread)
                    frontier.append(_waiting[holder.thread])
        return False


def holding(guards: GuardSet, function: Callable[..., T], *arguments: object) -> T:
    """Call `function` under the guards, which are released wherever Ctrl-C lands."""
    try:
        try:
            guards.acquire(None)
        except BorrowError:
            if not guards.is_optional:
                raise
        result = function(*arguments)
        guards.release()
    except BaseException:
        guards.release()
        raise
    return result


def new_turn(context: DeviceContext) -> StridedView:
    """Return a byte that is nowhere, whose guard threads take turns at."""
    return flat_view(without_memory(context), 0, 1, BYTE, False)


def claim_to(turn: StridedView) -> GuardSet:
    """Return a guard on a turn. A thread that would deadlock for it goes on without."""
    guards = GuardSet((), (turn,))
    guards.is_optional = True
    return guards


def holders_of(allocation: Allocation) -> list[GuardSet]:
    return [guards for guards in allocation.guards if guards.is_held and _is_alive(guards)]


def current_task() -> object:
    asyncio = sys.modules.get("asyncio.tasks")
    if asyncio is None or not hasattr(asyncio, "all_tasks"):  # It may be half imported.
        return None
    return asyncio.events._get_running_loop() and asyncio.current_task()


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


def _refusal(view: StridedView, write: bool, reason: str) -> BorrowError:
    verb = "write" if write else "read"
    return BorrowError(f"Cannot {verb} bytes {view.low} to {view.high}: {reason}")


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
    _first_new_thread, _forking_thread = next(_numbers), _this_thread()
    _waiting.clear()
