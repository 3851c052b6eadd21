"""Tier: the memory of one device, under one limit."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import TypeAlias
from weakref import WeakSet, ref

from storage_core._base import cython
from storage_core._base.locks import lock
from storage_core._device.context import DeviceContext
from storage_core._memory.allocation import Allocation, Backing
from storage_core._memory.guards import new_turn
from storage_core._memory.pool import UNLIMITED, Pool
from storage_core._placement.eviction import EvictionQueue

BackUp: TypeAlias = Callable[[list[Allocation]], list[Backing]]
"""Copies resident allocations to the tier below."""


class Tally:
    """A number of bytes, to which each `Share` adds for as long as it lives."""

    def __init__(self) -> None:
        self.changes: deque[int] = deque()  # A finalizer may take no lock, but may append.
        self._total = 0

    def total(self) -> int:
        with lock:
            return self._add_up()

    def _add_up(self) -> int:
        while self.changes:
            self._total += self.changes[0]
            del self.changes[0]
        return self._total


@cython.no_gc
@cython.cclass
class Share:
    __slots__ = ("_changes", "_nbytes")

    def __init__(self, tally: Tally, nbytes: int) -> None:
        self._changes, self._nbytes = tally.changes, nbytes
        tally.changes.append(nbytes)
        tally.total()

    def __del__(self) -> None:
        if getattr(self, "_nbytes", 0):  # Ctrl-C may have come before it was filled in.
            self._changes.append(-self._nbytes)


class Tier:
    """A device's pools and its limit, and what it knows of the allocations that may leave it.

    Attributes:
        pinned_pool: The host blocks that this device has pinned, if it can.
        pools: Those that count against `limit`.
        back_up: Where idle allocations go when room is short, or None if they stay.
        live: The allocations that could be spilled.
        spares: Those that came back, and keep a host copy only to save a later download.
        turn: Held to bring allocations back.
    """

    def __init__(self, context: DeviceContext, pool: Pool, pinned_pool: Pool | None) -> None:
        self.context, self.pool, self.pinned_pool = context, pool, pinned_pool
        self.pools = [pool]
        self.limit = UNLIMITED
        self.back_up: BackUp | None = None
        self.live: dict[ref[Allocation], None] = {}
        self.forget = self.live.pop  # One object, where each lookup would make another.
        self.spares: WeakSet[Allocation] = WeakSet()
        self.queue = EvictionQueue()
        self.spilled, self.on_disk = Tally(), Tally()
        self.turn = new_turn(context)

    def in_use(self) -> int:
        total = 0
        for pool in self.pools:
            total += pool.in_use()
        return total

    def reserved(self) -> int:
        """Return the bytes of all live and cached blocks."""
        with lock:
            total = self.in_use()
            for pool in self.pools:
                total += pool.cached
        return total

    def trim(self) -> None:
        """Free idle cached blocks that are over the limit, as after it was lowered."""
        excess = 0 if self.limit == UNLIMITED else self.reserved() - self.limit
        for pool in self.pools if excess > 0 else []:
            excess -= pool.free_idle(excess)

    def allocations(self) -> list[Allocation]:
        return [one for reference in list(self.live) if (one := reference()) is not None]


tiers: dict[DeviceContext, Tier] = {}
"""That of each open device."""
