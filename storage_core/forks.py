"""What a forked child may keep. Drivers lose their threads in a fork, and hang if called."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable

from storage_core.errors import DeviceUnavailableError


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
