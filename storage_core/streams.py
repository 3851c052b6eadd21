"""Streams as users see them, and the runtime that they belong to."""

from __future__ import annotations

from typing import Any, Self

from storage_core.backend import Runtime
from storage_core.device import Device, DeviceLike
from storage_core.errors import InvalidArgumentError
from storage_core.memory.engine import Queue
from storage_core.memory.place import Place, find, selected


class Stream:
    """An in-order queue of work on one device. Make one with `stream`.

    Inside `with stream:` this thread's work on that device goes to it. Leaving does not wait.
    """

    def __init__(self, device: DeviceLike, *, native: object = None) -> None:
        self._place = place = find(device)
        self._queue: Queue | None = None
        if native is not None:
            self._queue = queue_for(place, native)
        elif place.engine.streams is not None:
            self._queue = Queue(place.engine, place.engine.call(place.engine.streams.create))

    def __repr__(self) -> str:
        return f"Stream(device='{self.device}')"

    @property
    def device(self) -> Device:
        """Where the work runs."""
        return self._place.device

    @property
    def native(self) -> Any:
        """The backend's own stream, or None on a device without streams."""
        return None if self._queue is None else self._queue.stream.native

    def synchronize(self) -> None:
        """Wait for all the work on this stream so far."""
        self._place.engine.queue()  # Raises in a forked child.
        if self._queue is not None:
            self._place.engine.attempt(self._queue.stream.synchronize)
        self._place.collect()

    def __enter__(self) -> Self:
        if self._queue is not None:
            self._place.engine.entered.queues.append(self._queue)
        return self

    def __exit__(self, *exception: object) -> None:
        # Generators and tasks can leave their blocks in any order.
        queues = self._place.engine.entered.queues
        for position in reversed(range(len(queues))):
            if queues[position] is self._queue:
                del queues[position]
                break


def stream(device: DeviceLike, *, native: object = None) -> Stream:
    """Make a reusable stream on a device, or wrap `native`, a stream of the caller's own."""
    return Stream(device, native=native)


def synchronize(device: DeviceLike | None = None) -> None:
    """Wait for all work on a device or, with None, on every device in use."""
    for place in selected(device):
        place.synchronize()


def runtime(device: DeviceLike) -> Any:
    """Return the backend's own context for a device, such as a `cl.Context`, or None."""
    capability = find(device).driver.capability(Runtime)
    return None if capability is None else capability.context


def queue_for(place: Place, stream: object) -> Queue | None:
    """Return the queue of a Stream or a native stream or, for None, this thread's current one."""
    if stream is None:
        return place.engine.queue()
    if not isinstance(stream, Stream):
        return place.engine.wrap(stream)
    if stream._place is not place:
        raise InvalidArgumentError(
            f"The stream is of another device: {stream.device}, not {place.device}."
        )
    return stream._queue
