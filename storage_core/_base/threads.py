"""Starts threads safely from one that may be interrupted."""

import _thread
import threading
from queue import SimpleQueue


def start_thread(thread: threading.Thread) -> None:
    """Call `thread.start()` where Ctrl-C cannot land, and raise what it raises.

    An interrupted `start` can keep a lock that the new thread needs, and Python then waits for that
    thread at exit, for ever.
    """
    outcome: SimpleQueue[Exception | None] = SimpleQueue()

    def start() -> None:
        try:
            thread.start()
        except Exception as error:
            outcome.put(error)
        else:
            outcome.put(None)

    _thread.start_new_thread(start, ())
    if (error := outcome.get()) is not None:
        raise error
