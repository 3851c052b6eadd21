"""What a forked child may keep. Drivers lose their threads in a fork, and hang if called."""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from storage_core.errors import DeviceUnavailableError

# A fork goes ahead after this, in case the import is itself waiting for the forking thread.
_PATIENCE_SECONDS = 10.0

_changed = threading.Condition()
_importers: list[int] = []


def after_fork(reset: Callable[[], None]) -> Callable[[], None]:
    """Run the decorated function in every forked child."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)
    return reset


def keep_for_good(inherited: object) -> None:
    """Never finalize an object, even at exit: it may wait for work that only the parent does."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


def survives_fork(kind: str) -> bool:
    return kind in ("cpu", "meta")


def inherited_error(what: object) -> DeviceUnavailableError:
    return DeviceUnavailableError(
        f"{what} was opened before this process was forked, and cannot be used in the child. "
        'Start workers with the "spawn" or "forkserver" method.'
    )


@contextmanager
def importing() -> Iterator[None]:
    """Hold forks back during a lazy import, whose lock a child would wait on for ever."""
    with _changed:
        _importers.append(threading.get_ident())
    try:
        yield
    finally:
        with _changed:
            _importers.remove(threading.get_ident())
            _changed.notify_all()


def _await_imports() -> None:
    _changed.acquire()
    _changed.wait_for(lambda: set(_importers) <= {threading.get_ident()}, _PATIENCE_SECONDS)


@after_fork
def _forget_other_importers() -> None:
    global _changed
    _changed = threading.Condition()
    _importers[:] = [thread for thread in _importers if thread == threading.get_ident()]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_await_imports, after_in_parent=lambda: _changed.release())
