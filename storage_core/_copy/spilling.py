"""Moves idle allocations to host memory and back, so that a device can hold more than fits.

An allocation is moved out only under a write guard on all of it, and while nothing else has its
address. Every `Access` brings it back first. Its bytes are always in its block, its host copy, or
both: a step that fails changes neither.
"""

from __future__ import annotations

import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import suppress

from storage_core._base.locks import new_lock
from storage_core._copy import operations, routes
from storage_core._copy.filling import repeat
from storage_core._device.context import DeviceContext
from storage_core._memory.allocation import Allocation, residency_lock
from storage_core._memory.ordering import wait_for
from storage_core._memory.view import BYTE, StridedView, flat_view
from storage_core._placement.access import Access
from storage_core._placement.allocating import allocate_pinned, allocate_scratch, announce
from storage_core._placement.devices import host_context
from storage_core.errors import BorrowError, OutOfMemoryError

# How long an allocation waits for other threads to finish with memory that it could then spill.
_BUSY_SECONDS = 2.0

_lock = new_lock()


class Residency:
    """Where the bytes of one allocation are, and when they will probably be needed next.

    Attributes:
        lock: Held while the allocation moves in either direction, or is being exported.
        host_copy: The same bytes on the host. After a return it is kept until they are written.
        is_zero: Whether it was discarded or is new, and unwritten since, so needs no copy.
        is_fixed: Whether its address was given out with no way to learn when that use ends.
        trips: How often it has left, so that a note of its old address is seen to be stale.
    """

    def __init__(self, spiller: Spiller, allocation: Allocation) -> None:
        self.lock = threading.RLock()
        self.nbytes = allocation.block.requested
        self.counted = allocation.block.counted()
        self.host_copy: StridedView | None = None
        self.is_spilled = self.is_zero = self.is_fixed = False
        self.trips = 0
        self._spiller = spiller
        self._last_use = spiller.clock
        self._interval = 0
        self._prefetched_at: int | None = None

    def use(self, allocation: Allocation, write: bool) -> None:
        """Prepare for a use on the device. The caller holds a guard, or the lock."""
        if self.is_spilled:
            self.bring_back(allocation)
        if write:
            self.host_copy, self.is_zero = None, False
        # The clock ticks with each spill. Uses between two ticks count as one.
        gap = self._spiller.clock - self._last_use
        if gap:
            self._interval = max(gap, self._interval * 7 // 8)
            self._last_use += gap
        self._prefetched_at = None

    def time_to_next_use(self) -> int:
        """Guess from the time between its uses. The longer it is overdue, the later that gets.

        Spilling what is needed last keeps part of a model that is read in a loop on the device.
        The least recently used layer is the one that is needed next, so that rule would keep none.
        """
        if self._prefetched_at is not None:
            return self._spiller.clock - self._prefetched_at
        return abs(self._interval - (self._spiller.clock - self._last_use))

    def for_reading(self, view: StridedView) -> StridedView:
        """Return where another device should read `view`: if it is away, in its host copy."""
        with self.lock:
            if self.is_spilled and self.host_copy is not None:
                return view.moved_to(self.host_copy.allocation)
        self.use(view.allocation, False)
        return view

    def prefetch(self, allocation: Allocation) -> None:
        self.bring_back(allocation, flush=False)
        self._prefetched_at = self._spiller.clock

    def bring_back(self, allocation: Allocation, *, flush: bool = True) -> None:
        """Queue the upload on the current stream. Later work on the block is ordered after it."""
        with self.lock:
            if not self.is_spilled:
                return
            home = allocate_scratch(allocation.context, self.nbytes)
            try:
                whole = flat_view(home, 0, self.nbytes, BYTE, False)
                if self.host_copy is None:
                    repeat(whole, b"\0")
                else:
                    began = time.perf_counter()
                    routes.upload(whole, self.host_copy, wait=False, flush=flush)
                    operations.announce(host_context(), allocation.context, self.nbytes, began)
            except BaseException:
                home.release()
                raise
            allocation.take_block_of(home)
            self.is_spilled = False
        announce(allocation)

    def needs_download(self) -> bool:
        return not (self.is_spilled or self.is_zero or self.host_copy is not None)

    def give_up_block(self, allocation: Allocation) -> None:
        if not self.is_spilled:
            self.is_spilled = True
            self.trips += 1
            allocation.return_block()

    def drop_kept_copy(self) -> None:
        if self.lock.acquire(blocking=False):
            try:
                if not self.is_spilled:
                    self.host_copy = None
            finally:
                self.lock.release()


class Spiller:
    """The spilling of one device.

    Attributes:
        clock: How many allocations a lack of room has spilled.
    """

    def __init__(self, context: DeviceContext) -> None:
        self.clock = 0
        self._context = context
        self._turn = threading.RLock()

    def bring_back_all(self, access: Access, timeout: float | None) -> None:
        """Bring back all the views of an access that holds its guards, and note their use.

        Threads take turns at this, and give up their guards while they wait. Otherwise two could
        each hold part of what they need, and leave no room for the rest.
        """
        while not self._turn.acquire(blocking=False):
            access.release()
            with self._turn:
                pass
            access.acquire(timeout)
        try:
            for view in access.views:
                if view.allocation.residency is not None and view.nbytes:
                    view.allocation.residency.use(view.allocation, view in access.writes)
        finally:
            self._turn.release()

    def track_new(self, allocation: Allocation) -> None:
        """Its values mean nothing until it is written, so a spill need not keep them."""
        residency_of(allocation).is_zero = True

    def spilled_bytes(self) -> int:
        return sum(state.counted for state in self._residencies() if state.is_spilled)

    def drop_kept_copies(self) -> None:
        """Free the host copies of allocations that are back on the device."""
        for state in self._residencies():
            state.drop_kept_copy()

    def make_room(self, nbytes: int) -> bool:
        """Spill about `nbytes` of idle allocations, and say whether there is now more room."""
        deadline, before = time.monotonic() + _BUSY_SECONDS, self._context.pool.in_use()
        while True:
            try:
                freed, is_busy = self._spill_idle(nbytes)
            except BaseException as error:
                traceback.clear_frames(error.__traceback__)  # They hold every live allocation.
                raise
            if freed or self._context.pool.in_use() < before:
                return True
            if not is_busy or time.monotonic() > deadline:
                return False
            time.sleep(0.001)

    def _spill_idle(self, nbytes: int) -> tuple[int, bool]:
        """Return how much was spilled, and whether other threads are using what else could be."""
        resident, unexplained = [], self._context.pool.in_use()
        for allocation in self._live():
            unexplained -= allocation.block.counted()
            guards = allocation.guards
            if obstacle_to(allocation) or any(holder.is_this_threads() for holder in guards):
                continue
            if allocation.block.size:
                resident.append(allocation)
        # The rest is scratch memory, or is being allocated just now, perhaps by another thread.
        is_busy = unexplained > 0 and threading.active_count() > 1
        resident.sort(key=lambda one: residency_of(one).time_to_next_use(), reverse=True)
        freed = 0
        for allocation in resident:
            freed += self._spill_if_idle(allocation)
            if freed >= nbytes:
                break
        return freed, is_busy or bool(resident)

    def _spill_if_idle(self, allocation: Allocation) -> int:
        state = residency_of(allocation)
        if allocation.guards or not state.lock.acquire(blocking=False):
            return 0
        access = Access((), (whole_of(allocation),))
        try:
            with suppress(BorrowError):
                access.acquire(0)
            if not access.is_held or not allocation.block.size or obstacle_to(allocation):
                return 0
            move_out([allocation], False)
            self.clock += 1
            return state.counted
        finally:
            access.release()
            state.lock.release()

    def _live(self) -> list[Allocation]:
        references = list(self._context.allocations or ())
        return [allocation for reference in references if (allocation := reference()) is not None]

    def _residencies(self) -> Iterator[Residency]:
        return filter(None, (allocation.residency for allocation in self._live()))


def move_out(allocations: list[Allocation], discard: bool) -> None:
    """Give blocks back to the pool. The caller holds their locks, and a guard on all of each."""
    copies: dict[Allocation, StridedView] = {}
    try:
        for allocation in () if discard else allocations:
            if allocation.residency.needs_download():
                whole = whole_of(allocation)
                copies[allocation] = copy = _host_memory_for(whole)
                if allocation.block.exported:
                    # Another library's kernels may outlive its reference.
                    allocation.context.synchronize()
                began = time.perf_counter()
                routes.download(copy, whole, wait=False, flush=False)
                operations.announce(allocation.context, host_context(), whole.nbytes, began)
        for copy in reversed(copies.values()):
            wait_for(None, copy, write=False, replace=False)
    except BaseException:
        for copy in copies.values():
            copy.allocation.release()
        raise
    for allocation in allocations:
        state = allocation.residency
        if discard:
            state.host_copy, state.is_zero = None, True
        elif allocation in copies:
            state.host_copy = copies[allocation]
        state.give_up_block(allocation)


def _host_memory_for(view: StridedView) -> StridedView:
    context = view.allocation.context
    try:
        host = allocate_pinned(context, view.nbytes)
    except OutOfMemoryError:
        if context.pinned_pool is None:
            raise
        host = allocate_scratch(host_context(), view.nbytes)
    return flat_view(host, 0, view.nbytes, BYTE, False)


def spiller_of(context: DeviceContext) -> Spiller:
    with _lock:
        if context.spiller is None:
            context.spiller = Spiller(context)
        spiller: Spiller = context.spiller
    return spiller


def residency_of(allocation: Allocation) -> Residency:
    """Start to track an allocation. Until then, using it costs nothing extra."""
    if allocation.residency is None:
        spiller = spiller_of(allocation.context)
        with residency_lock:
            if allocation.residency is None:
                allocation.residency = Residency(spiller, allocation)
    state: Residency = allocation.residency
    return state


def whole_of(allocation: Allocation) -> StridedView:
    """View the bytes that were asked for when the allocation was made."""
    nbytes, state = allocation.block.requested, allocation.residency
    return flat_view(allocation, 0, nbytes if state is None else state.nbytes, BYTE, False)


def obstacle_to(allocation: Allocation) -> str | None:
    """Say why others may hold the address of an allocation for longer than one call."""
    if allocation.block.external:
        return "it was imported or adopted, so its memory is not ours"
    if allocation.residency is not None and allocation.residency.is_fixed:
        return "it was exported through the CUDA array interface, which never gives it back"
    if allocation.has_exports():
        return "another library still has it. Drop that array first"
    return None
