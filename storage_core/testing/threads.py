"""Runs jobs at the same moment, so that a race or a deadlock can show."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable

from storage_core.testing.rules import require

HUNG_AFTER_SECONDS = 60


def together(*jobs: Callable[[], object]) -> None:
    """Run each job on a thread of its own, and raise the first error."""
    start = threading.Barrier(len(jobs))
    errors: list[BaseException] = []

    def run(job: Callable[[], object]) -> None:
        start.wait()
        try:
            job()
        except BaseException as error:
            errors.append(error)

    # Daemons, so that a deadlock fails one test and does not keep the process from ending.
    threads = [threading.Thread(target=run, args=(job,), daemon=True) for job in jobs]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(HUNG_AFTER_SECONDS)
            require(
                not thread.is_alive(),
                "calls from several threads all finish",
                f"a thread is still running after {HUNG_AFTER_SECONDS} s",
            )
    finally:
        sys.setswitchinterval(interval)
    if errors:
        raise errors[0]
