"""Ends the process when a backend hangs, since a call into a driver cannot be interrupted."""

from __future__ import annotations

import faulthandler
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# Python's thread reports the hang. If the driver holds the GIL, faulthandler's follows this late.
_GRACE_SECONDS = 2


class Watchdog:
    """Limits each step to `seconds`. After that it prints the stacks and exits with status 1."""

    def __init__(self, seconds: float, verdict: str) -> None:
        self._seconds, self._verdict = seconds, verdict
        # During a test, pytest points the standard streams at files of its own.
        self._output, self._errors = os.dup(1), os.dup(2)
        faulthandler.enable(self._errors)

    @contextmanager
    def watching(self, step: str) -> Iterator[None]:
        timer = threading.Timer(self._seconds, self._end, [step])
        timer.daemon = True
        late = self._seconds + _GRACE_SECONDS
        faulthandler.dump_traceback_later(late, file=self._errors, exit=True)
        try:
            timer.start()
            yield
        finally:
            timer.cancel()
            faulthandler.cancel_dump_traceback_later()

    def watch_exit(self) -> None:
        """Limit Python's exit too, which waits for a backend's threads before `atexit` runs."""
        threading.Thread(target=self._limit_exit, daemon=True).start()

    def _limit_exit(self) -> None:
        threading.main_thread().join()
        faulthandler.dump_traceback_later(self._seconds, file=self._errors, exit=True)

    def _end(self, step: str) -> None:
        try:
            faulthandler.dump_traceback(self._errors)
            failure = f"{step}: timed out after {self._seconds:g} s, so the run ends here."
            os.write(self._output, f"\n{self._verdict}{failure}\n".encode())
        finally:
            os._exit(1)
