"""Notices a call that interrupts another one on the same thread.

A signal handler or a finalizer can run between any two lines, and may use the device. It must not
wait for a lock that the interrupted call holds, since that call resumes only after it.
"""

import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


class Section(threading.local):
    """Code that takes a lock, ours or a library's, and so cannot run inside itself."""

    _inside = False

    def run(self, function: Callable[..., T], *arguments: object) -> T | None:
        """Call `function`, or return None if this thread is in the section already."""
        if self._inside:
            return None
        try:
            self._inside = True
            return function(*arguments)
        finally:
            self._inside = False
