"""Holds an OpenCL queue back, so that a test decides when the work behind it runs."""

import threading

from tests.support.parts import need_module

cl = need_module("pyopencl")

# Neither is a measure of speed: correct code passes however slowly it runs.
HEAD_START = 0.1  # For work that wrongly does not wait.
PATIENCE = 20  # With a call that wrongly does.


class Gate:
    """A barrier on a user event. It opens by itself in the end, so that a test fails, not hangs."""

    def __init__(self, queue):
        self._event = cl.UserEvent(queue.context)
        self._lock = threading.Lock()
        self._timers = []
        self.is_shut = True
        cl.enqueue_barrier(queue, wait_for=[self._event])
        self._open_in(PATIENCE)

    def open(self):
        with self._lock:
            if self.is_shut:
                self.is_shut = False
                self._event.set_status(cl.command_execution_status.COMPLETE)
        for timer in self._timers:
            timer.cancel()

    def open_soon(self):
        """Open while the test is inside its next call, if that call waits as it should."""
        self._open_in(HEAD_START)

    def _open_in(self, seconds):
        self._timers.append(threading.Timer(seconds, self.open))
        self._timers[-1].start()
