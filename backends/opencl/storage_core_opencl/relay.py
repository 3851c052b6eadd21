"""A thread that takes blocking steps in order, so that its caller need not wait.

Handing it a step takes no lock. One that Ctrl-C left held, as it can inside `concurrent.futures`
or `Thread.start`, would hang the next call.
"""

import _thread
import atexit
import os
import weakref
from collections.abc import Callable
from queue import SimpleQueue

Step = Callable[[], None]


class _Thread:
    """Runs until it is given None. It does not refer to its `Relay`, which can so be dropped."""

    def __init__(self) -> None:
        self.steps: SimpleQueue[Step | None] = SimpleQueue()
        self.is_started = False
        self._claim, self._running = _thread.allocate_lock(), _thread.allocate_lock()
        self._running.acquire()

    def start(self) -> None:
        """Repeat this if it was interrupted. Only the first thread to arrive serves."""
        _thread.start_new_thread(self._serve, ())
        _started.add(self)
        self.is_started = True

    def _serve(self) -> None:
        if self._claim.acquire(blocking=False):
            while step := self.steps.get():
                step()
                del step
            _started.discard(self)
            self._running.release()

    def finish(self) -> None:
        self.steps.put(None)
        self._running.acquire()


_started: set[_Thread] = set()
_is_exiting = False


class Relay:
    """Its thread starts with the first step, and ends once the relay is dropped."""

    def __init__(self) -> None:
        self._thread = _Thread()
        weakref.finalize(self, self._thread.steps.put, None).atexit = False

    def submit(self, step: Step) -> bool:
        """Queue a step that raises nothing, or return False if Python runs no more threads."""
        if _is_exiting:
            return False
        if not self._thread.is_started:
            try:
                self._thread.start()
            except RuntimeError:
                return False
        self._thread.steps.put(step)
        return True


@atexit.register
def _finish_all() -> None:
    """Take the remaining steps, since the driver's work waits for them."""
    global _is_exiting
    _is_exiting = True
    for thread in _started.copy():
        thread.finish()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_started.clear)
