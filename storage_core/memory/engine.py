"""Calls to one device's driver, its queues, and fences that say how far each queue has got.

Tickets order fences without asking the driver: a fence takes one after its work is queued and
before its event is recorded, so its event also covers every lower ticket on that queue.
"""

from __future__ import annotations

import itertools
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar
from weakref import WeakValueDictionary

from storage_core.backend import Event, Stream, Streams
from storage_core.errors import (
    BackendError,
    InvalidArgumentError,
    OutOfBoundsError,
    OutOfMemoryError,
    StorageError,
)
from storage_core.forks import inherited_error
from storage_core.registry import Driver

T = TypeVar("T")

_tickets = itertools.count(1)


class _Entered(threading.local):
    """The queues whose `with` blocks this thread is in, innermost last."""

    def __init__(self) -> None:
        self.queues: list[Queue] = []


class Engine:
    """The only way from the core to a driver, so that every failure becomes a typed error."""

    def __init__(self, driver: Driver, make_room: Callable[[], None]) -> None:
        self.device = driver.device
        self.backend = driver.backend
        self.streams: Streams | None = driver.capability(Streams)
        self.inherited = False
        self.reached = 0
        self.keepers: deque[Fence] = deque()
        self.entered = _Entered()
        self._make_room = make_room
        self._wrapped: WeakValueDictionary[int, Queue] = WeakValueDictionary()
        self.default: Queue | None = None
        if self.streams is not None:
            self.default = Queue(self, self.attempt(self.streams.default))

    def attempt(self, function: Callable[..., T], *arguments: object) -> T:
        """Call the driver once."""
        if self.inherited:
            raise inherited_error(self.device)
        try:
            return function(*arguments)
        except StorageError:
            raise
        except Exception as error:
            raise self._translate(function, error) from error

    def call(self, function: Callable[..., T], *arguments: object) -> T:
        """Call the driver. If it runs out of memory, empty the cache and try once more."""
        try:
            return self.attempt(function, *arguments)
        except OutOfMemoryError:
            self._make_room()
        return self.attempt(function, *arguments)

    def offer(self, function: Callable[..., T], *arguments: object) -> T:
        """Call the driver with an object of the user's, which it may refuse."""
        try:
            return self.call(function, *arguments)
        except BackendError as error:
            cause = error.__cause__
            if isinstance(cause, IndexError):
                raise OutOfBoundsError(f"{self.device}: {cause}") from cause
            if isinstance(cause, TypeError | ValueError):
                raise InvalidArgumentError(f"{self.device}: {cause}") from cause
            raise

    def _translate(self, function: object, error: Exception) -> StorageError:
        step = getattr(function, "__name__", "a call").lstrip("_")
        if isinstance(error, MemoryError):
            return OutOfMemoryError(
                f"{self.device} ran out of memory in {step}: {error}. Drop some storages."
            )
        return BackendError(f"{self.device} failed in {step}: {type(error).__name__}: {error}")

    def queue(self) -> Queue | None:
        """Return where this thread's work goes: None on a device without streams."""
        if self.inherited:
            raise inherited_error(self.device)
        if self.default is None:
            return None
        queues = self.entered.queues
        return queues[-1] if queues else self.default

    def wrap(self, native: object) -> Queue:
        """Return a queue on a stream of the user's."""
        if self.streams is None:
            raise InvalidArgumentError(f"{self.device} has no streams, so cannot use {native!r}.")
        queue = self._wrapped.get(id(native))
        if queue is None:
            queue = Queue(self, self.offer(self.streams.wrap, native))
            queue.original = native  # Its id must stay its own.
            self._wrapped[id(native)] = queue
        return queue

    def synchronize(self) -> None:
        if self.streams is not None:
            ticket = next(_tickets)
            self.attempt(self.streams.synchronize)
            self.reached = max(self.reached, ticket)
            self.sweep(thorough=True)

    def sweep(self, *, thorough: bool = False) -> None:
        """Let go of foreign memory whose work has ended, oldest first."""
        for _ in range(len(self.keepers)):
            try:
                fence = self.keepers.popleft()
            except IndexError:
                return
            try:
                if not fence.done() and not thorough:
                    return
            finally:
                if not fence.ended:
                    (self.keepers.append if thorough else self.keepers.appendleft)(fence)


class Queue:
    """One stream of a device. Every fence on it with a ticket up to `reached` has ended."""

    __slots__ = ("__weakref__", "engine", "original", "reached", "stream")

    def __init__(self, engine: Engine, stream: Stream) -> None:
        self.engine = engine
        self.stream = stream
        self.original: object = None
        self.reached = 0

    def settle(self) -> None:
        """Outwait the queued work while another exception is on its way to the caller."""
        with suppress(Exception):
            self.stream.synchronize()


class Fence:
    """The end of the work so far on one queue or, with no queue, on the whole device.

    A fence whose wait raised has ended too, but is `suspect`: what it wrote may be incomplete.
    """

    __slots__ = ("ended", "engine", "event", "kept", "queue", "suspect", "ticket")

    def __init__(self, engine: Engine, queue: Queue | None) -> None:
        self.engine = engine
        self.queue = queue
        self.ticket = next(_tickets)
        self.event: Event | None = None
        self.ended = self.suspect = False
        self.kept: tuple[object, ...] = ()

    def keep(self, memory: object) -> None:
        """Hold `memory`, which no pool holds, until the work has ended."""
        if not self.kept:
            self.engine.keepers.append(self)
        self.kept += (memory,)

    def is_known_done(self) -> bool:
        """Answer without asking the driver."""
        if not self.ended and self.ticket <= max(
            self.engine.reached, self.queue.reached if self.queue else 0
        ):
            self._end()
        return self.ended

    def done(self) -> bool:
        event = self.event
        if not self.is_known_done() and event is not None and self._ask(event.done):
            self._pass()
        return self.ended

    def wait(self) -> None:
        event = self.event
        if self.is_known_done():
            return
        if self.queue is None:
            self.engine.synchronize()
        else:
            self._ask((event or self.queue.stream).synchronize)
        self._pass()

    def confirm(self) -> None:
        """Ask again about suspect work, and raise if it did fail."""
        if self.event is not None:
            self.engine.attempt(self.event.synchronize)
        self.suspect = False

    def _ask(self, question: Callable[[], T]) -> T:
        try:
            return self.engine.attempt(question)
        except (BackendError, OutOfMemoryError):
            # The work may still be running, and its memory is about to count as idle.
            if self.queue is not None:
                self.queue.settle()
            self.suspect = True
            self._end()
            raise

    def _pass(self) -> None:
        if self.queue is not None and self.event is not None:
            self.queue.reached = max(self.queue.reached, self.ticket)
        self._end()

    def _end(self) -> None:
        self.ended, self.kept = True, ()
