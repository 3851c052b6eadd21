"""Starts threads safely from one that may be interrupted."""

import _thread
import threading


def start_thread(thread: threading.Thread) -> None:
    """Call `thread.start()` where Ctrl-C cannot land, and raise what it raises.

    An interrupted `start` can keep a lock that the new thread needs, and Python then waits for that
    thread at exit, for ever.
    """
    errors: list[Exception] = []
    starting = threading.Lock()

    def start() -> None:
        try:
            thread.start()
        except Exception as error:
            errors.append(error)
        starting.release()

    starting.acquire()
    _thread.start_new_thread(start, ())
    starting.acquire()
    if errors:
        raise errors.pop()
