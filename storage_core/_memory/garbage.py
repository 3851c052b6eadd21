"""The cycle collector: what it must not see, and running it since garbage may hold blocks."""

from __future__ import annotations

import gc
import sys
import time

import numpy as np

from storage_core._base.dtypes import NDArray

# Without the GIL, what a sleeping thread made is freed one collection after it is dropped.
# A block lies two such objects deep.
_PASSES = 3 if "free-threading" in sys.version else 1
# The wait is bounded, since our caller may be a finalizer of the collection that is running.
_PATIENCE_SECONDS = 1.0
_new_holder = np.empty((), object).copy


def hide_from_collector(value: object) -> NDArray:
    """Return a holder that keeps `value` from being finalized until the holder itself is freed.

    The collector runs the finalizers of a dead cycle in any order, so one could give memory back
    while another still reads it. It cannot see inside a NumPy array, so `value` is not part of
    the cycle, and outlives all of those finalizers. A cycle through the holder is never collected.

    The compiled core needs no holder: the collector cannot see inside its `no_gc` classes either.
    """
    holder = _new_holder()
    holder[()] = value
    return holder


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
