"""Holds guards on other threads, and tells when a thread has begun to wait for one."""

import contextlib
import threading
import time
from concurrent.futures import Future

from storage_core._memory import guards

PATIENCE_SECONDS = 30


def start(job):
    """Run a job on a daemon thread, so that a deadlock fails one test and no more."""
    future = Future()

    def run():
        try:
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


@contextlib.contextmanager
def held_elsewhere(guard):
    """Keep another thread inside the context manager `guard`."""
    entered, leave = threading.Event(), threading.Event()

    def hold():
        with guard:
            entered.set()
            leave.wait()

    holder = start(hold)
    try:
        wait_until(lambda: entered.is_set() or holder.done())
        yield
    finally:
        leave.set()
        holder.result(PATIENCE_SECONDS)


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.001)


def waiters():
    """Count the threads that are waiting for a guard."""
    return len(guards._waiting)


def require_unguarded(*storages):
    """Raise BorrowError if any thread, this one included, holds a guard on the storages."""
    # The other thread lives on for a moment after its result, and must not keep them alive.
    left = list(storages)

    def take_each():
        while left:
            with left.pop().native(write=True, timeout=0):
                pass

    start(take_each).result(PATIENCE_SECONDS)
