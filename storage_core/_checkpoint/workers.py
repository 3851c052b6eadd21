"""Shares jobs between the calling thread and a few others, which never outlive the call."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import partial
from typing import TypeVar

from storage_core._base.threads import start_thread

T = TypeVar("T")
R = TypeVar("R")

# The errors so far of the `share` that this thread works for.
_errors: ContextVar[Sequence[BaseException]] = ContextVar("errors", default=())


class _Stopped(BaseException):
    """Ends a step whose result nobody wants any more."""


def leave_if_stopped() -> None:
    """End this thread's step if another has failed. A step that may wait long calls it often."""
    if _errors.get():
        raise _Stopped


def thread_limit(default: int) -> int:
    """Return how many threads may work at once. The cpu plugin reads the same variable."""
    setting = os.environ.get("STORAGE_CORE_NUM_THREADS", "").strip()
    return int(setting) if setting.isdecimal() and int(setting) else default


def usable_cores() -> int:
    has_affinity = hasattr(os, "sched_getaffinity")
    return thread_limit(len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1)


def share(
    jobs: Iterable[T],
    work: Callable[[T], Iterable[R]],
    report: Callable[[R], object],
    threads: int,
) -> None:
    """Start the jobs in order, and stop at the first error, which is raised here.

    `work` gives a result for each step of a job, which can be stopped between two. `report` gets
    the results, always on the calling thread. Once this returns or raises, even for Ctrl-C, no job
    is running, so the caller may free what they were writing.
    """
    if threads == 1:  # Loads of one small tensor are common, and need none of the rest.
        for job in jobs:
            for result in work(job):
                report(result)
        return
    waiting, results = deque(jobs), deque[R]()
    errors: list[BaseException] = []

    def work_on_all(after_step: Callable[[], None]) -> None:
        _errors.set(errors)
        with suppress(_Stopped):
            while not errors:
                try:
                    job = waiting.popleft()
                except IndexError:
                    return
                for result in work(job):
                    results.append(result)
                    after_step()
                    leave_if_stopped()

    def assist(busy: threading.Lock) -> None:
        with busy:
            try:
                work_on_all(lambda: None)
            except BaseException as error:
                errors.append(error)

    def report_all() -> None:
        while results:
            report(results.popleft())

    # An interrupted `Thread.join` can mark a running thread as ended, so each holds a lock too.
    locks = [threading.Lock() for _ in range(min(threads, len(waiting)) - 1)]
    started = []
    try:
        with suppress(RuntimeError):  # With no more threads to be had, fewer do the work.
            for lock in locks:
                # The context carries the caller's current streams.
                run = partial(copy_context().run, assist, lock)
                thread = threading.Thread(target=run, name="storage-core-load")
                start_thread(thread)
                started.append(thread)
        copy_context().run(work_on_all, report_all)
    except BaseException as error:
        errors.insert(0, error)
    finally:
        while locks:
            try:
                with locks[-1]:
                    locks.pop()
            except BaseException as interruption:
                errors.insert(0, interruption)
        for thread in started:
            thread.join()
    if errors:
        try:
            raise errors[0]
        finally:
            # The errors' tracebacks hold this frame, and so the caller's. The list must not be
            # left empty, or a thread that starts late would go on working.
            errors[:] = [_Stopped()]
    report_all()
