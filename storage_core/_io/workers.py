"""Shares jobs between the calling thread and a few others, which never outlive the call."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")


def usable_cores() -> int:
    """Return how many threads may work at once. The cpu plugin reads the same variable."""
    setting = os.environ.get("STORAGE_CORE_NUM_THREADS", "").strip()
    if setting.isdecimal() and int(setting):
        return int(setting)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def share(
    jobs: Iterable[T], work: Callable[[T], int], report: Callable[[int], None], threads: int
) -> None:
    """Start the jobs in order, and stop at the first error, which is raised here.

    `report` gets each result of `work`, always on the calling thread. Once this returns or
    raises, even for Ctrl-C, no job is running, so the caller may free what they were writing.
    """
    waiting, results = deque(jobs), deque[int]()
    errors: list[BaseException] = []

    def work_on_one() -> bool:
        try:
            job = waiting.popleft()
        except IndexError:
            return False
        results.append(work(job))
        return True

    def assist(busy: threading.Lock) -> None:
        with busy:
            try:
                while work_on_one():
                    pass
            except BaseException as error:
                errors.append(error)
                waiting.clear()

    def report_all() -> None:
        while results:
            report(results.popleft())

    # An interrupted `Thread.join` can mark a running thread as ended, so each holds a lock too.
    locks = [threading.Lock() for _ in range(min(threads, len(waiting)) - 1)]
    started = []
    try:
        with suppress(RuntimeError):  # With no more threads to be had, fewer do the work.
            for lock in locks:
                thread = threading.Thread(target=assist, args=(lock,), name="storage-core-load")
                thread.start()
                started.append(thread)
        while work_on_one():
            report_all()
    finally:
        while locks:
            try:
                waiting.clear()
                with locks[-1]:
                    locks.pop()
            except BaseException as interruption:
                errors.insert(0, interruption)
        for thread in started:
            thread.join()
    if errors:
        raise errors[0]
    report_all()
