"""Brings allocations back on another thread, so that reading overlaps with computing.

That thread lives only while there is something to read. Its errors are dropped: the allocation
stays spilled, and its use meets the same error.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from contextvars import Context, copy_context
from weakref import ref

from storage_core._base.locks import lock
from storage_core._base.threads import start_thread
from storage_core._memory.allocation import Allocation
from storage_core._memory.guards import claim_to, holding
from storage_core._placement.returning import use_soon
from storage_core._placement.spilling import backing_if_spilled, guard_on_no_bytes, track
from storage_core._placement.tiers import tiers
from storage_core.errors import OutOfMemoryError

_waiting: deque[tuple[ref[Allocation], Context]] = deque()
_thread: threading.Thread | None = None


def prefetch(allocations: Iterable[Allocation]) -> None:
    """Queue the uploads from the host on the current stream, and then start the slower reads."""
    global _thread
    try:
        for allocation in allocations:
            _queue(allocation)
    finally:
        if _waiting and (_thread is None or not _thread.is_alive()):
            _thread = thread = threading.Thread(target=finish, name="storage-core-prefetch")
            with suppress(RuntimeError):  # With no more threads to be had, its use will read it.
                start_thread(thread)


def _queue(allocation: Allocation) -> None:
    backing = backing_if_spilled(allocation)
    if backing is None or not backing.is_slow:
        holding(guard_on_no_bytes(allocation), use_soon, allocation)
    elif not track(allocation).is_wanted:
        job = ref(allocation), copy_context()  # The context has the current stream.
        track(allocation).is_wanted = True
        _waiting.append(job)


def finish() -> None:
    """Read all that is waiting. Any number of threads may, and each returns once it is all back."""
    global _thread
    while (_waiting or _thread) and threading.main_thread().is_alive():
        with lock:
            if not _waiting:
                if _thread is threading.current_thread():
                    _thread = None
                return
            reference, context = job = _waiting[0]
        context.copy().run(_read_in_turn, reference())
        with lock:
            if _waiting and _waiting[0] is job:
                _waiting.popleft()


def _read_in_turn(allocation: Allocation | None) -> None:
    if allocation is not None:
        turn, guards = claim_to(tiers[allocation.context].turn), guard_on_no_bytes(allocation)
        holding(turn, holding, guards, _read_if_wanted, allocation)


def _read_if_wanted(allocation: Allocation) -> None:
    residency = track(allocation)
    if residency.is_wanted:
        try:
            use_soon(allocation)
        except OutOfMemoryError:  # Each of the others would run the cycle collector in vain too.
            for reference, _ in _waiting.copy():
                if (other := reference()) is not None and other.context is allocation.context:
                    track(other).is_wanted = False
        except Exception:
            pass
        residency.is_wanted = False
