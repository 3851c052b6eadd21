"""The core's one lock, which is held only briefly and is unlocked in a forked child.

It is reentrant because a finalizer or a signal handler may call us while its thread holds it. Being
the only one, it cannot then be taken in the wrong order. Longer exclusion is a guard's job.
"""

from __future__ import annotations

import os
import threading
import time
from typing import Any

from storage_core._base import cython
from storage_core._base.fork import after_fork


class Lock:
    """The compiled core's lock, with the methods of an `RLock` at a fraction of its cost.

    Compiled code keeps the GIL until it calls something that waits, so testing and setting a field
    is one step. For the same reason a thread seldom finds the lock taken.

    The hottest code calls `acquire` and `release`, which cost less than `with`. It calls `acquire`
    inside the `try`, so that Ctrl-C cannot land between the two.
    """

    __slots__ = ("depth", "owner")

    def __init__(self) -> None:
        self.depth = self.owner = 0

    def acquire(self) -> None:
        thread = _thread_id()  # type: ignore[name-defined]  # noqa: F821 (from the `.pxd` file)
        while self.depth and self.owner != thread:
            time.sleep(0.00005)
        self.owner = thread
        self.depth += 1

    def release(self) -> None:
        if self.depth and self.owner == _thread_id():  # type: ignore[name-defined]  # noqa: F821
            self.depth -= 1

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.release()

    def _is_owned(self) -> bool:
        return bool(self.depth and self.owner == _thread_id())  # type: ignore[name-defined]  # noqa: F821

    def _at_fork_reinit(self) -> None:
        self.depth = 0


_chosen: Any = Lock() if cython.compiled else threading.RLock()
lock: Lock = _chosen
if hasattr(os, "fork"):
    after_fork(lock._at_fork_reinit)  # What the standard library does with its own locks.


def may_wait() -> bool:
    """Say whether this thread may wait for another. A finalizer under the lock may not."""
    return not lock._is_owned()
