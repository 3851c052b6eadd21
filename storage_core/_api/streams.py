"""Streams as users see them, and the runtime that they belong to."""

from __future__ import annotations

import weakref
from collections.abc import Generator
from typing import Any, NoReturn, Self

from storage_core._base.device import Device, DeviceLike
from storage_core._device.context import DeviceContext, entered
from storage_core._device.streams import StreamEvent, StreamState
from storage_core._placement import prefetching
from storage_core._placement.devices import collect, get_context, open_contexts
from storage_core.backend import Runtime
from storage_core.errors import InvalidArgumentError

_LONGEST_PAUSE_SECONDS = 0.002

# What `current_stream` gives: each device's default Stream, and the one last entered for any other.
_defaults: dict[DeviceContext, Stream] = {}
_entered: weakref.WeakKeyDictionary[StreamState, weakref.ref[Stream]] = weakref.WeakKeyDictionary()


class Event:
    """A point in a stream. Make one with `Stream.record`. A task may `await` it."""

    _event: StreamEvent | None

    def __init__(self, *arguments: NoReturn, **keywords: NoReturn) -> None:
        raise InvalidArgumentError("Make an Event with stream.record().")

    def done(self) -> bool:
        """Say, without waiting, whether the work before this point has finished."""
        event = self._event
        if event is None:
            return True
        event.stream.owner.require_usable()
        is_done = event.done()
        if event.failed:
            event.confirm()
        return is_done

    def synchronize(self) -> None:
        """Wait for the work before this point."""
        if not self.done() and self._event is not None:
            self._event.synchronize()

    def __await__(self) -> Generator[Any, None, None]:
        import asyncio

        pause = 0.0
        while not self.done():  # Not every driver can call back, but all can be asked.
            yield from asyncio.sleep(pause).__await__()
            pause = min(2 * pause + 1e-5, _LONGEST_PAUSE_SECONDS)


class Stream:
    """An in-order queue of work on one device. Make one with `stream`.

    Inside `with stream:` the work of this thread or asyncio task on that device goes to it.
    Leaving does not wait.
    """

    def __init__(self, device: DeviceLike, *, native: object = None) -> None:
        self._context = context = get_context(device)
        self._state: StreamState | None = None
        if native is not None:
            self._state = state_of(context, native)
        elif context.streams is not None:
            self._state = context.add_stream(context.call(context.streams.create))

    def __repr__(self) -> str:
        return f"Stream(device='{self.device}')"

    @property
    def device(self) -> Device:
        """Where the work runs."""
        return self._context.device

    @property
    def native(self) -> Any:
        """The backend's own stream, or None on a device without streams."""
        return None if self._state is None else self._state.native

    def synchronize(self) -> None:
        """Wait for all the work on this stream so far."""
        self._context.require_usable()
        if self._state is not None:
            self._state.synchronize()
        collect(self._context)

    def record(self) -> Event:
        """Mark the end of the work so far on this stream. Without streams, it is done at once."""
        self._context.require_usable()
        event = object.__new__(Event)
        event._event = None if self._state is None else self._state.record()
        return event

    def wait(self, event: Event) -> None:
        """Hold later work on this stream back until `event`. Across backends, the host waits."""
        if not isinstance(event, Event):
            raise InvalidArgumentError(
                f"wait takes an Event from stream.record(), not a {type(event).__name__}."
            )
        self._context.require_usable()
        if self._state is None or event._event is None or event._event.is_known_done():
            event.synchronize()
        else:
            self._state.wait(event._event)

    def __enter__(self) -> Self:
        if self._state is not None:
            _entered[self._state] = weakref.ref(self)
            entered.set((self._state, *entered.get()))
        return self

    def __exit__(self, *exception: object) -> None:
        streams = list(entered.get())
        if self._state in streams:  # Generators can leave their blocks in any order.
            streams.remove(self._state)
            entered.set(tuple(streams))


def stream(device: DeviceLike, *, native: object = None) -> Stream:
    """Make a reusable stream on a device, or wrap `native`, a stream of the caller's own."""
    return Stream(device, native=native)


def current_stream(device: DeviceLike) -> Stream:
    """Return the stream that the work of this thread or task on a device goes to now."""
    context = get_context(device)
    state = context.current_stream()
    is_default = state is None or state is context.default_stream
    found = _defaults.get(context) if state is None or is_default else _entered[state]()
    if found is None:
        found = object.__new__(Stream)
        found._context, found._state = context, state
    return _defaults.setdefault(context, found) if is_default else found


def synchronize(device: DeviceLike | None = None) -> None:
    """Wait for all work on a device or, with None, on every device in use."""
    prefetching.finish()
    for context in open_contexts() if device is None else [get_context(device)]:
        try:
            # Collecting first lets this wait count for exported blocks that were dropped before it.
            collect(context)
        finally:
            context.synchronize()
        collect(context)


def runtime(device: DeviceLike) -> Any:
    """Return the backend's own context for a device, such as a `cl.Context`, or None."""
    capability = get_context(device).capabilities[Runtime]
    return None if capability is None else capability.context


def state_of(context: DeviceContext, stream: object) -> StreamState | None:
    """Return the state of a Stream or a native stream or, for None, the current one."""
    if stream is None:
        return context.current_stream()
    if not isinstance(stream, Stream):
        return context.wrap_stream(stream)
    if stream._context is not context:
        raise InvalidArgumentError(
            f"The stream is of another device: {stream.device}, not {context.device}."
        )
    return stream._state
