"""Ctrl-C at a chosen moment of the pure Python core."""

import contextlib
import sys


def interrupt_at(nth, job, *arguments):
    """Interrupt a job at the `nth` place in the core where Python looks for signals.

    Those are the start of a Python function and the return from a C function. Return the place, or
    None if the job has fewer.
    """
    places = []

    def watch(frame, event, argument):
        # Python 3.14 itself skips `__exit__` after an interrupt here: see docs/limits.md.
        if event == "c_return" and argument.__name__ == "__enter__":
            return
        if event in ("call", "c_return") and frame.f_globals["__name__"].startswith(
            "storage_core."
        ):
            places.append(f"{event} in {frame.f_code.co_qualname}, line {frame.f_lineno}")
            if len(places) == nth:
                raise KeyboardInterrupt

    with contextlib.suppress(KeyboardInterrupt):
        sys.setprofile(watch)
        try:
            job(*arguments)
        finally:
            sys.setprofile(None)
    return places[-1] if len(places) == nth else None
