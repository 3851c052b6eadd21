"""Locks that end with their process, and so tell a live writer's files from a dead one's.

Not every file system has them. So they only spare writers an error, and no data depends on them.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from storage_core._base import fork

with suppress(ImportError):
    import fcntl


_descriptors: set[int] = set()


@fork.after_fork
def _leave_the_locks_to_the_parent() -> None:
    while _descriptors:
        os.close(_descriptors.pop())


@contextmanager
def holding(path: Path, *, wait: bool = True) -> Iterator[bool]:
    """Lock a file or a folder where the system can, and say whether someone else has it."""
    descriptor, is_taken = None, False
    try:
        with suppress(OSError, NameError):
            operation = fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB)
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            _descriptors.add(descriptor)
            try:
                fcntl.flock(descriptor, operation)
            except BlockingIOError:
                is_taken = True
        yield is_taken
    finally:
        if descriptor in _descriptors:
            _descriptors.remove(descriptor)
            os.close(descriptor)


def is_held(path: Path) -> bool:
    with holding(path, wait=False) as is_taken:
        return is_taken
