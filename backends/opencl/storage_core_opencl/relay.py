"""A thread that takes blocking steps in order, so that its caller need not wait.

The steps are C functions, and C iterators lead from one to the next. In Python code, the cycle
collector could run a user's finalizer on this thread, which might then wait for one of its steps.

Handing it steps takes no lock. One that Ctrl-C left held, as it can inside `concurrent.futures`
or `Thread.start`, would hang the next call.
"""

import _thread
import atexit
import gc
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from operator import call, is_
from queue import SimpleQueue
from typing import Any

Step = Callable[[], object]


class _Thread:
    """Runs until it is given None. It does not refer to its `Relay`, which can so be dropped."""

    def __init__(self) -> None:
        self.jobs: SimpleQueue[Iterator[Step] | None] = SimpleQueue()
        self.is_started = False
        self.failure: str | None = None
        self._running = _thread.allocate_lock()
        self._running.acquire()
        last: list[Step] = [partial(_started.discard, self), self._running.release]
        steps = chain(chain.from_iterable(iter(self.jobs.get, None)), iter(last))
        self._results = map(call, steps)
        self._unclaimed = iter([self._results])
        self._on_duty = [True]

    def start(self) -> None:
        """Repeat this if it was interrupted. Only the first thread to arrive gets the steps."""
        for _ in range(2):  # The collector may hold up one of them as it starts, but never both.
            self._launch(chain.from_iterable(self._unclaimed), self._on_duty)
            _started.add(self)
        self.is_started = True

    def add(self, steps: list[Step]) -> None:
        """Python 3.11 may still collect as a step returns, and a new thread then takes over."""
        taker: Any = threading.RLock()

        def hand_over(*_: object) -> None:
            if taker._is_owned() and self in _started:
                taker.release()
                relieved, self._on_duty = self._on_duty, [True]
                self._launch(self._results, self._on_duty)
                relieved.clear()

        watch = partial(gc.callbacks.append, hand_over)
        unwatch = partial(gc.callbacks.remove, hand_over)
        self.jobs.put(iter(deque([taker.acquire, watch, *steps, unwatch, None]).popleft, None))

    def _launch(self, results: Iterator[object], on_duty: list[bool]) -> None:
        while_on_duty = map(is_, iter(on_duty.__len__, 0), results)
        _thread.start_new_thread(self._serve, (deque[object](maxlen=0).extend, while_on_duty))

    def _serve(
        self, exhaust: Callable[[Iterator[object]], None], results: Iterator[object]
    ) -> None:
        while True:
            try:
                return exhaust(results)
            except Exception as error:
                self.failure = self.failure or str(error)

    def finish(self) -> None:
        self.jobs.put(None)
        self._running.acquire()


_started: set[_Thread] = set()
_is_exiting = False


class Relay:
    """Its thread starts with the first step, and ends once the relay is dropped."""

    def __init__(self) -> None:
        self._thread = _Thread()
        weakref.finalize(self, self._thread.jobs.put, None).atexit = False

    @property
    def failure(self) -> str | None:
        """What the first step to fail has raised. The later steps are still taken."""
        return self._thread.failure

    def submit(self, steps: list[Step]) -> bool:
        """Queue steps, each held only until taken, or return False if no thread can be started."""
        if _is_exiting:
            return False
        if not self._thread.is_started:
            try:
                self._thread.start()
            except RuntimeError:
                return False
        self._thread.add(steps)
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
