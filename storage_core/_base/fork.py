"""Makes the core safe to use in a forked child.

A child has only the thread that forked. Locks that other threads held must be unlocked, and a
driver, which has lost its own threads, hangs if it is called.
"""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import ref

from storage_core.errors import DeviceUnavailableError

# A fork goes ahead after this, in case the import is itself waiting for the forking thread.
_IMPORT_WAIT_SECONDS = 10.0

_resets: list[Callable[[], None]] = []
_changed = threading.Condition()
_importers: list[int] = []
_parents_own: set[ref[object]] = set()  # A WeakSet's callback is Python, and could swallow Ctrl-C.
_held_over_fork: list[object] = []


def after_fork(reset: Callable[[], None]) -> Callable[[], None]:
    """Run the decorated function in every forked child."""
    _resets.append(reset)
    return reset


def keep_forever(inherited: object) -> None:
    """Never finalize an object, even at exit: it may wait for work that only the parent does."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


def leave_to_parent(holder: object) -> None:
    """Keep for ever, in any forked child, an object whose end would call a driver."""
    _parents_own.add(ref(holder, _parents_own.discard))


def _live_holders() -> list[object]:
    return [holder() for holder in _parents_own.copy()]


def survives_fork(kind: str) -> bool:
    return kind in ("cpu", "meta")


def inherited_error(what: object) -> DeviceUnavailableError:
    return DeviceUnavailableError(
        f"{what} was opened before this process was forked, and cannot be used in the child. "
        'Start workers with the "spawn" or "forkserver" method.'
    )


@contextmanager
def importing() -> Iterator[None]:
    """Delay forks during a lazy import, whose lock a child would wait on for ever."""
    with _changed:
        _importers.append(threading.get_ident())
    try:
        yield
    finally:
        with _changed:
            _importers.remove(threading.get_ident())
            _changed.notify_all()


def _before_fork() -> None:
    _changed.acquire()
    _changed.wait_for(lambda: set(_importers) <= {threading.get_ident()}, _IMPORT_WAIT_SECONDS)
    # A child drops the locals of the other threads before any handler runs.
    _held_over_fork.extend(_live_holders())


def _in_parent() -> None:
    try:
        _held_over_fork.clear()
    finally:
        _changed.release()


def _in_child() -> None:
    global _changed
    keep_forever(_live_holders())
    _held_over_fork.clear()
    _changed = threading.Condition()
    _importers[:] = [thread for thread in _importers if thread == threading.get_ident()]
    for reset in _resets:
        reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
