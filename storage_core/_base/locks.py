"""The core's locks: reentrant, held only briefly, and unlocked in a forked child.

They are reentrant because a finalizer or a signal handler may call us while its thread holds one.
"""

from __future__ import annotations

import threading
import time
from typing import Any
from weakref import WeakSet

from storage_core._base import cython
from storage_core._base.fork import after_fork

_locks: WeakSet[Any] = WeakSet()


class Lock:
    """The compiled core's lock, with the methods of an `RLock` at a fraction of its cost.

    Compiled code keeps the GIL until it calls something that waits, so testing and setting a field
    is one step. For the same reason a thread seldom finds the lock taken.

    The hottest code calls `acquire` and `release`, which cost less than `with`. It calls `acquire`
    inside the `try`, so that Ctrl-C cannot land between the two.
    """

    __slots__ = ("__weakref__", "depth", "owner")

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

    def _at_fork_reinit(self) -> None:
        self.depth = 0


def new_lock() -> Lock:
    lock: Any = Lock() if cython.compiled else threading.RLock()
    _locks.add(lock)
    return lock  # type: ignore[no-any-return]


@after_fork
def _unlock_all() -> None:
    for lock in list(_locks):
        lock._at_fork_reinit()  # What the standard library does with its own locks.
