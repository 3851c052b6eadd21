"""Runs the cycle collector before an allocation is refused, since garbage may hold blocks."""

from __future__ import annotations

import gc
import sys
import time

# Without the GIL, what a sleeping thread made is freed one collection after it is dropped.
# A block lies two such objects deep.
_PASSES = 3 if "free-threading" in sys.version else 1
# The wait is bounded, since our caller may be a finalizer of the collection that is running.
_PATIENCE_SECONDS = 1.0


def collect_garbage() -> None:
    """`gc.collect` does nothing while another collection is running, so wait a while for that."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    for _ in range(_PASSES):
        while not _collects() and time.monotonic() < deadline:
            time.sleep(0.001)


def _collects() -> bool:
    before: int = gc.get_stats()[-1]["collections"]
    gc.collect()
    return bool(gc.get_stats()[-1]["collections"] > before)
