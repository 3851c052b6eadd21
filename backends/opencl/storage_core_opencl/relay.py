"""A thread that takes blocking steps in order, so that its caller need not wait.

The steps are C functions that make no objects, and C iterators lead from one to the next. Otherwise
the cycle collector could run a user's finalizer on this thread, which might wait for a later step.

Handing it steps takes no lock. One that Ctrl-C left held, as it can inside `concurrent.futures`
or `Thread.start`, would hang the next call.
"""

import _thread
import atexit
import os
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from operator import call
from queue import SimpleQueue

Step = Callable[[], object]


def _exhaust(results: Iterator[object]) -> Step:
    return partial(deque[object](maxlen=0).extend, results)


class _Thread:
    """Runs until it is given None. It does not refer to its `Relay`, which can so be dropped."""

    def __init__(self) -> None:
        self.jobs: SimpleQueue[Iterator[Step] | None] = SimpleQueue()
        self.is_started = False
        self.failures: set[str] = set()
        self._running = _thread.allocate_lock()
        self._running.acquire()
        last: list[Step] = [partial(_started.discard, self), self._running.release]
        steps = chain(chain.from_iterable(iter(self.jobs.get, None)), iter(last))
        self._unclaimed = iter([map(call, steps)])

    def start(self) -> None:
        """Repeat this if it was interrupted. Only the first thread to arrive gets the steps."""
        for _ in range(2):  # The collector may hold up one of them as it starts, but never both.
            _thread.start_new_thread(self._serve, (_exhaust(chain.from_iterable(self._unclaimed)),))
            _started.add(self)
        self.is_started = True

    def _serve(self, take_steps: Step) -> object:
        while True:
            try:
                return take_steps()
            except Exception as error:
                self.failures.add(str(error))

    def finish(self) -> None:
        self.jobs.put(None)
        self._running.acquire()


_started: set[_Thread] = set()
_is_exiting = False


class Relay:
    """Its thread starts with the first step, and ends once the relay is dropped."""

    def __init__(self) -> None:
        self._thread = _Thread()
        self.failures = self._thread.failures
        weakref.finalize(self, self._thread.jobs.put, None).atexit = False

    def submit(self, steps: list[Step], then: Step) -> bool:
        """Queue steps, or return False if Python runs no more threads.

        An error ends them, and is added to `failures`. Either way they are dropped before `then`.
        """
        if _is_exiting:
            return False
        if not self._thread.is_started:
            try:
                self._thread.start()
            except RuntimeError:
                return False
        job = deque([_exhaust(map(call, steps)), then, None])
        self._thread.jobs.put(iter(job.popleft, None))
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
