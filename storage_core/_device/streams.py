"""Streams and events, with what the core knows of their progress.

Recording an event costs a driver call, so work is first assigned to its stream's *open* event,
which is recorded only when something needs it. Events are numbered as they close, so a finished
event implies all the earlier ones of its stream.
"""

from __future__ import annotations

import itertools
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol, TypeVar

from storage_core._base import fork
from storage_core._base.locks import lock
from storage_core.errors import BackendError, OutOfMemoryError

T = TypeVar("T")

_OPEN = sys.maxsize
_numbers = itertools.count(1)


class StreamOwner(Protocol):
    """What a stream needs of its `DeviceContext`."""

    backend: Any
    inherited: bool
    all_streams: Any
    events_with_memory: deque[StreamEvent]

    def require_usable(self) -> None: ...
    def call(self, function: Callable[..., T], *arguments: object) -> T: ...
    def call_once(self, function: Callable[..., T], *arguments: object) -> T: ...


class StreamState:
    """One stream of a device.

    Attributes:
        handle: The backend's stream.
        native: The runtime's own object, which users see.
        open_event: The event of the work queued since the last one closed, if there is any.
        reached: Every event of this stream with a number up to this has finished.
        stalled_at: The value of `reached` when the pool last gave up waiting for this stream.
        failed_at: The number of its last event when a wait for it last raised, or 0 if none has.
        wrapped: The user's own object, if this stream was made from one.
    """

    __slots__ = (
        "__weakref__",
        "failed_at",
        "handle",
        "native",
        "open_event",
        "owner",
        "reached",
        "stalled_at",
        "wrapped",
    )

    def __init__(self, owner: StreamOwner, handle: Any, native: object) -> None:
        self.owner = owner
        self.handle = handle
        self.native = native
        self.open_event: StreamEvent | None = None
        self.reached = self.failed_at = 0
        self.stalled_at = -1
        self.wrapped: object = None
        fork.leave_to_parent(self)

    def current_event(self) -> StreamEvent:
        """Return the event that will follow all the work queued so far."""
        with lock:
            if self.open_event is None:
                self.open_event = StreamEvent(self)
            return self.open_event

    def close_event(self) -> StreamEvent:
        """Give the open event its number. Later work belongs to the next one."""
        with lock:
            event = self.current_event()
            event.number = next(_numbers)
            self.open_event = None
        return event

    def record(self) -> StreamEvent:
        """Record an event after all the work queued so far, which also flushes that work."""
        event = self.close_event()
        fork.leave_to_parent(event)
        event.handle = self.owner.call(self.handle.record)
        return event

    def wait(self, event: StreamEvent) -> None:
        """Make later work on this stream wait for `event`. Across backends, the host waits."""
        if event.stream is self or event.awaited_by is self:
            return
        if event.stream.owner.backend is not self.owner.backend:
            event.synchronize()
            return
        self.owner.call(self.handle.wait, event.recorded())
        event.awaited_by = self

    def synchronize(self) -> None:
        self.close_event().synchronize()

    def drain(self) -> None:
        """Wait for the queued work while another exception is on its way to the caller."""
        with suppress(Exception):
            self.handle.synchronize()


class StreamEvent:
    """A point in a stream.

    Attributes:
        handle: The backend's event, once it has been recorded.
        failed: Whether waiting for it raised. It then counts as finished, but what its work wrote
            may be incomplete.
        awaited_by: The last stream that was made to wait for it, and need not wait again.
        kept: External memory that must live until its work has finished.
    """

    __slots__ = (
        "__weakref__",
        "awaited_by",
        "failed",
        "finished",
        "handle",
        "kept",
        "number",
        "stream",
    )

    def __init__(self, stream: StreamState) -> None:
        self.stream = stream
        self.number = _OPEN
        self.handle: Any = None
        self.finished = self.failed = False
        self.awaited_by: StreamState | None = None
        self.kept: set[object] | None = None

    def keep(self, memory: object) -> int:
        """Keep `memory` alive until this event has finished, and return how much it now keeps."""
        kept = self.kept
        if kept is None:
            kept = self.kept = set()
            self.stream.owner.events_with_memory.append(self)
        kept.add(memory)
        return len(kept)

    def recorded(self) -> Any:
        """Return the backend's event, recording it now if that was put off."""
        if self.handle is None:
            fork.leave_to_parent(self)
            self.handle = self.stream.record().handle
        return self.handle

    def is_known_done(self) -> bool:
        """Answer without asking the driver."""
        if not self.finished:
            owner = self.stream.owner
            if (
                owner.inherited  # The work goes on in the parent alone.
                or self.number <= self.stream.reached
                or self.number <= owner.all_streams.reached
            ):
                self._finish()
        return self.finished

    def done(self) -> bool:
        """Ask the driver, without waiting. The device as a whole can only be waited for."""
        if not self.is_known_done() and self.stream is not self.stream.owner.all_streams:
            handle = self.recorded()
            if self._ask(handle.done):
                self._advance()
        return self.finished

    def finishes_within(self, seconds: float) -> bool:
        """Poll for a while, since no driver has a wait that can time out."""
        deadline = time.monotonic() + seconds
        while not self.done():
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.0002)
        return True

    def synchronize(self) -> None:
        if self.is_known_done():
            return
        if self.number == _OPEN:
            self.stream.close_event()
        self._ask((self.stream.handle if self.handle is None else self.handle).synchronize)
        self._advance()

    def confirm(self) -> None:
        """Ask again about work whose wait raised, and raise if it did fail."""
        waitable = self.stream.handle if self.handle is None else self.handle
        self.stream.owner.call_once(waitable.synchronize)
        self.failed = False

    def _ask(self, question: Callable[[], T]) -> T:
        stream = self.stream
        try:
            return stream.owner.call_once(question)
        except (BackendError, OutOfMemoryError):
            if stream is not stream.owner.all_streams:
                # The work may still be running, and its memory is about to count as idle.
                stream.failed_at = stream.close_event().number
                stream.drain()
                self.failed = True
                self._finish()
            raise

    def _advance(self) -> None:
        self.stream.reached = max(self.stream.reached, self.number)
        self._finish()

    def _finish(self) -> None:
        self.finished = True
        self.kept = self.awaited_by = None
