"""Many readers or one writer for each byte, between the threads of this process.

An operation takes all its guards at once or none, so operations never deadlock among themselves.
Only a user's `with` block can hold one guard while waiting for another, and the wait that would
complete such a cycle raises. Waiters are not queued: a writer waits until no reader is left.
"""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from storage_core.errors import BorrowError
from storage_core.forks import after_fork
from storage_core.memory.allocation import Span
from storage_core.memory.block import Guard

T = TypeVar("T")

# Reentrant, because the collector can close a generator's `with` block at any allocation.
_lock = threading.RLock()
_changed = threading.Condition(_lock)
_holding: set[Claim] = set()
_waiting: dict[int, Claim] = {}
_numbers = itertools.count()


class _Thread(threading.local):
    """Numbers the threads. The system's own identifiers pass from ended threads to new ones."""

    def __init__(self) -> None:
        self.number = next(_numbers)


_this_thread = _Thread()


class Claim:
    """The guards of one operation, held for a `with` block."""

    __slots__ = ("_guards", "_thread", "_timeout")

    def __init__(self, write: Span | None, read: Span | None, timeout: float | None = None) -> None:
        self._thread = thread = _this_thread.number
        self._timeout = timeout
        self._guards: list[Guard] = []
        for span in (write, read):
            if span is not None:
                allocation, start, nbytes = span
                if nbytes:
                    guard = Guard(allocation.block, start, start + nbytes, span is write, thread)
                    self._guards.append(guard)

    def __enter__(self) -> None:
        try:
            with _lock:
                for guard in self._guards:
                    if guard.block.guards:
                        self._wait()
                        break
                _holding.add(self)
                for guard in self._guards:
                    guard.block.guards.append(guard)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *exception: object) -> None:
        with _lock:
            if self in _holding:
                for guard in self._guards:
                    if guard in guard.block.guards:
                        guard.block.guards.remove(guard)
                if _waiting:
                    _changed.notify_all()
                # Last, so that a second call, or a child forked meanwhile, can finish the job.
                _holding.remove(self)
            self._guards = []

    def run(self, function: Callable[..., T], *arguments: object) -> T:
        """Call `function` under the guards. Unlike `with`, this survives Ctrl-C in `__exit__`."""
        try:
            self.__enter__()
            result = function(*arguments)
            self.__exit__()
        except BaseException:
            self.__exit__()
            raise
        return result

    def _conflicts(self) -> Iterator[tuple[Guard, Guard]]:
        """Yield each wanted guard with each held one that excludes it."""
        for wanted in self._guards:
            for held in tuple(wanted.block.guards):
                if held.start < wanted.end and wanted.start < held.end:
                    own = held.thread == wanted.thread
                    if (wanted.write and not held.write) if own else (wanted.write or held.write):
                        yield wanted, held

    def _wait(self) -> None:
        deadline = None if self._timeout is None else time.monotonic() + self._timeout
        while conflicts := list(self._conflicts()):
            for wanted, held in conflicts:
                if held.thread == self._thread:
                    raise _refusal(wanted, "this thread holds a read guard there. Leave it first.")
                if self._is_awaited_by(held.thread):
                    raise _refusal(
                        wanted,
                        "the thread that holds them is waiting for this one. "
                        "Take guards in the same order in every thread.",
                    )
            left = None if deadline is None else deadline - time.monotonic()
            if left is not None and left <= 0:
                reason = f"another thread still holds them after {self._timeout} s."
                raise _refusal(conflicts[0][0], reason)
            try:
                _waiting[self._thread] = self
                _changed.wait(left if left is None else min(left, threading.TIMEOUT_MAX))
            finally:
                _waiting.pop(self._thread, None)

    def _is_awaited_by(self, thread: int) -> bool:
        """Say whether `thread` waits, directly or through others, for this claim's thread."""
        seen, frontier = set(), {thread}
        while frontier and self._thread not in frontier:
            seen |= frontier
            claims = [_waiting[other] for other in frontier if other in _waiting]
            frontier = {held.thread for claim in claims for _, held in claim._conflicts()} - seen
        return bool(frontier)


def _refusal(wanted: Guard, reason: str) -> BorrowError:
    verb = "write" if wanted.write else "read"
    return BorrowError(f"Cannot {verb} bytes {wanted.start} to {wanted.end}: {reason}")


@after_fork
def _forget_other_threads() -> None:
    global _lock, _changed
    _lock = threading.RLock()
    _changed = threading.Condition(_lock)
    _waiting.clear()
    for claim in list(_holding):
        if claim._thread != _this_thread.number:
            claim.__exit__()
