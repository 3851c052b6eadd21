"""`trace`: watches the allocations and copies of every thread for the length of a `with` block."""

from __future__ import annotations

import json
import os
import threading
import time
from typing import Self

from storage_core._copy import transfers
from storage_core._memory.allocation import Allocation
from storage_core._placement import allocating
from storage_core._tracing.records import Lifetime, Transfer, calling_site
from storage_core._tracing.report import describe
from storage_core._tracing.timeline import events
from storage_core.errors import InvalidArgumentError


class Trace:
    """The record of one `with` block, to be read inside it or after. Make one with `trace`."""

    def __init__(self) -> None:
        self._lifetimes: list[Lifetime] = []
        self._transfers: list[Transfer] = []
        self._began: float | None = None
        self._ended: float | None = None

    def __setstate__(self, state: dict[str, object]) -> None:
        """Open a pickle. The first release called the lifetimes leases."""
        vars(self).update({key.replace("_leases", "_lifetimes"): state[key] for key in state})

    def __enter__(self) -> Self:
        if self._began is not None:
            raise InvalidArgumentError("A trace records one `with` block. Call trace() again.")
        self._began = time.perf_counter()
        allocating.watchers.append(self._note_allocation)
        transfers.watchers.append(self._note_transfer)
        return self

    def __exit__(self, *exception: object) -> None:
        allocating.watchers.remove(self._note_allocation)
        transfers.watchers.remove(self._note_transfer)
        self._ended = self._settle()

    def report(self) -> str:
        """List what the block allocated and is live now, by device and by allocating line.

        Small views that keep large allocations alive are pointed out.
        """
        self._start()
        return describe(self._lifetimes[:])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write each device's memory over time, and the transfers, as JSON that Perfetto opens."""
        timeline = events(
            self._lifetimes[:], self._transfers[:], self._start(), self._ended or self._settle()
        )
        with open(os.path.expanduser(path), "w", encoding="utf-8") as file:
            json.dump({"traceEvents": timeline, "displayTimeUnit": "ms"}, file)

    def _start(self) -> float:
        if self._began is None:
            raise InvalidArgumentError("The trace has not begun. Write `with trace() as t:`.")
        return self._began

    def _settle(self) -> float:
        """End the lifetimes that failed calls have released, and return the time."""
        for lifetime in self._lifetimes[:]:
            lifetime.allocation()
        return time.perf_counter()

    def _note_allocation(self, new: Allocation) -> None:
        self._lifetimes.append(Lifetime(new))

    def _note_transfer(self, source: str, target: str, nbytes: int, began: float) -> None:
        now, thread = time.perf_counter(), threading.get_native_id()
        self._transfers.append(Transfer(source, target, nbytes, began, now, thread, calling_site()))


def trace() -> Trace:
    """Record allocations and copies in `with trace() as t:`, for `t.report()` and `t.save()`."""
    return Trace()
