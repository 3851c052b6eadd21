"""Chooses what to spill: the allocation whose next use is furthest away.

That keeps part of a model that is read in a loop on the device. The least recently used layer is
the one that is needed next, so that rule would keep none.
"""

from __future__ import annotations

import itertools
from heapq import heappop, heappush
from typing import TypeAlias
from weakref import ref

from storage_core._base.locks import lock
from storage_core._memory.allocation import Allocation, Residency

_Entry: TypeAlias = tuple[int, int, "ref[Allocation]"]
"""When an allocation is due, its ticket, and itself."""

_tickets = itertools.count(1)


class EvictionQueue:
    """Resident allocations, by how far from now they are due.

    One that is long overdue will probably be needed as late as one that is due far ahead, so there
    is a heap for each end. An entry is void once its allocation has another ticket.

    Attributes:
        clock: How many allocations a lack of room has spilled. Uses between two ticks count as one.
        usual_bytes: The size of the larger ones among the latest of those.
    """

    def __init__(self) -> None:
        self.clock = self.usual_bytes = 0
        self._earliest: list[_Entry] = []
        self._latest: list[_Entry] = []
        self._sweep_at = 0

    def expect_next_use(self, residency: Residency) -> int:
        """Note a use, and guess the next from the time between those so far."""
        if gap := self.clock - residency.last_use:
            residency.interval = max(gap, residency.interval * 7 // 8)
            residency.last_use += gap
        return residency.last_use + residency.interval

    def push(self, allocation: Allocation, residency: Residency, due: int) -> None:
        if residency.ticket and residency.due == due:
            return
        reference, ticket = ref(allocation), next(_tickets)
        with lock:
            residency.due, residency.ticket = due, ticket
            heappush(self._earliest, (due, ticket, reference))
            heappush(self._latest, (-due, ticket, reference))
            if len(self._earliest) + len(self._latest) > self._sweep_at:
                for heap in (self._earliest, self._latest):
                    heap[:] = sorted(filter(_holder, heap))
                self._sweep_at = 4 * len(self._latest) + 64

    def pop(self) -> Allocation | None:
        with lock:
            candidates = self._front(self._earliest, 1) + self._front(self._latest, -1)
            if not candidates:
                return None
            chosen = max(candidates)[-1]
            assert chosen.residency is not None
            chosen.residency.ticket = 0
            return chosen

    def _front(self, heap: list[_Entry], sign: int) -> list[tuple[int, int, int, Allocation]]:
        """List the first allocation of a heap, if it has one, after what it is ranked by."""
        while heap:
            due, ticket, _ = entry = heap[0]
            if (allocation := _holder(entry)) is not None:
                return [(abs(sign * due - self.clock), -ticket, sign, allocation)]
            heappop(heap)
        return []


def _holder(entry: _Entry) -> Allocation | None:
    _, ticket, reference = entry
    allocation = reference()
    residency = None if allocation is None else allocation.residency
    return allocation if residency is not None and residency.ticket == ticket else None
