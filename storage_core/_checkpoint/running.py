"""Runs a save, at once or in the background, on the values that its tensors had at one moment.

Saves to one place take turns, in the order of their calls.
"""

from __future__ import annotations

import atexit
import logging
import threading
import weakref
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Generic, TypeAlias, TypeVar

from storage_core._base import fork
from storage_core._base.locks import lock
from storage_core._base.threads import start_thread
from storage_core._checkpoint.snapshots import Snapshot, access_to
from storage_core._checkpoint.text import quoted
from storage_core._checkpoint.writing import File, Progress, Sender
from storage_core._interop.data import release_on_error
from storage_core._placement.access import guarded
from storage_core.errors import InvalidArgumentError, OutOfMemoryError

T = TypeVar("T")
Work: TypeAlias = Callable[[list[File], Sender], T]
"""Writes the files through the sender. It must refer to no tensor itself."""


class _Turn:
    """One save's place in the queue of all that have not ended."""

    def __init__(self, place: Hashable) -> None:
        self.place, self.is_in_background = place, False
        self.thread = threading.current_thread()
        self.ended = threading.Event()

    def join_queue(self) -> list[_Turn]:
        """Return the saves to the same place that come first."""
        with lock:
            queued = _turns.copy()
            _turns.append(self)
        earlier = [turn for turn in queued if turn.place == self.place]
        if any(turn.thread is threading.current_thread() for turn in earlier):
            raise InvalidArgumentError("A save cannot begin inside another to the same path.")
        return earlier

    def end(self) -> None:
        with lock, suppress(ValueError):
            _turns.remove(self)
        self.ended.set()


class _Outcome(Future[T], Generic[T]):
    """A future whose failure is logged if nobody asks for it."""

    is_unasked = True

    def result(self, timeout: float | None = None) -> T:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.is_unasked = False
        return error

    def report(self) -> None:
        if self.is_unasked and self.done() and (error := self.exception()):
            logger = logging.getLogger("storage_core")
            logger.error("A save in the background failed.", exc_info=error)

    __del__ = report


_turns: list[_Turn] = []
_outcomes: weakref.WeakSet[_Outcome[Any]] = weakref.WeakSet()
_is_exiting = False


def run(
    place: Hashable, files: list[File], work: Work[T], progress: Progress | None, background: bool
) -> T | Future[T]:
    if progress is not None and not callable(progress):
        raise InvalidArgumentError(f"progress must be a function or None, not {quoted(progress)}.")
    turn = _Turn(place)
    try:
        earlier = turn.join_queue()
        if background:
            return _start(turn, earlier, _snapshot(files), work, progress)
        _wait_for(earlier)
        return guarded(access_to(files), work, files, Sender(files, progress), bring_back=False)
    finally:
        if not turn.is_in_background:
            turn.end()


def _snapshot(files: list[File]) -> Snapshot:
    running = _in_background()
    try:
        return Snapshot(files)
    except OutOfMemoryError:
        if not running:
            raise
    _wait_for(running)  # Their snapshots may be what takes the room.
    return Snapshot(files)


def _start(
    turn: _Turn, earlier: list[_Turn], snapshot: Snapshot, work: Work[T], progress: Progress | None
) -> Future[T]:
    outcome: _Outcome[T] = _Outcome()
    outcome.set_running_or_notify_cancel()
    with lock:
        _outcomes.add(outcome)

    claim = threading.Lock()  # Taken to write, or by an interrupted caller to prevent that.

    @release_on_error
    def write() -> T:
        try:
            _wait_for(earlier)
            return work(snapshot.files, Sender(snapshot.files, progress, snapshot.send))
        finally:
            snapshot.release()
            turn.end()

    def finish(outcomes: list[_Outcome[T]]) -> None:
        if not claim.acquire(blocking=False):
            return
        # The error's traceback holds this frame, which must not keep the future from being dropped.
        try:
            result = write()
        except BaseException as error:
            outcomes.pop().set_exception(error)
        else:
            outcomes.pop().set_result(result)

    thread = threading.Thread(
        target=finish, args=([outcome],), name="storage-core-save", daemon=False
    )
    if not _is_exiting and threading.main_thread().is_alive():
        try:
            turn.thread = thread
            start_thread(thread)
            turn.is_in_background = True
            return outcome
        except RuntimeError:  # No more threads are to be had.
            pass
        except BaseException:
            turn.is_in_background = not claim.acquire(blocking=False)
            if not turn.is_in_background:
                snapshot.release()
            raise
    turn.thread = threading.current_thread()
    finish([outcome])
    return outcome


def _in_background() -> list[_Turn]:
    turns = [turn for turn in _turns.copy() if turn.is_in_background]
    return [] if any(turn.thread is threading.current_thread() for turn in turns) else turns


def _wait_for(turns: list[_Turn]) -> None:
    for turn in turns:
        turn.ended.wait()


def _finish_all() -> None:
    """Wait for the saves while the thread pools that their clients use still take work."""
    global _is_exiting
    _is_exiting = True
    for turn in _in_background():
        turn.thread.join()


def _report_failures() -> None:
    for outcome in list(_outcomes):
        outcome.report()


@fork.after_fork
def _leave_the_saves_to_the_parent() -> None:
    _turns.clear()
    for outcome in list(_outcomes):
        is_done = outcome._state == "FINISHED"  # Another thread may have had its lock.
        outcome._condition, outcome.is_unasked = threading.Condition(), False
        if not is_done:
            Future.__init__(outcome)
            outcome.set_exception(
                InvalidArgumentError("This save belongs to the parent process. Wait for it there.")
            )


# `atexit` comes too late. These run in reverse, so before the one that closes the thread pools.
with suppress(AttributeError, RuntimeError):
    import concurrent.futures.thread  # noqa: F401

    threading._register_atexit(_finish_all)  # type: ignore[attr-defined]
atexit.register(_report_failures)
