"""DeviceContext: one device, with its backend, capabilities and streams.

Every call to a driver goes through its context, so every failure becomes a typed error.
"""

from __future__ import annotations

import dataclasses
import os
from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from storage_core import backend as protocols
from storage_core._base.device import Device
from storage_core._base.dtypes import DEFAULT_CONVERTIBLE
from storage_core._base.fork import inherited_error
from storage_core._device import protocol
from storage_core._device.plugins import Plugin
from storage_core._device.streams import StreamEvent, StreamState
from storage_core.errors import (
    BackendError,
    DeviceUnavailableError,
    InvalidArgumentError,
    OutOfBoundsError,
    OutOfMemoryError,
    StorageError,
)

T = TypeVar("T")


entered: ContextVar[tuple[StreamState, ...]] = ContextVar("entered", default=())
"""The streams whose `with` blocks this thread or task is in, innermost first."""


class DeviceContext:
    """There is one for each device, so contexts are compared by identity.

    Listing a backend's devices makes their contexts, which is cheap. `open` asks the backend for
    the rest, when the device is first used.

    Attributes:
        inherited: Whether a parent process opened the device, so that this one may not use it.
        default_stream: None on a device without streams.
        all_streams: The whole device as if it were one stream, which can only be synchronized.
        has_many_streams: Whether a second stream was ever made. Until then all work is in order
            by itself, and no event is recorded for it.
        events_with_memory: The events that keep external memory alive, oldest first.
        make_room: Empties the caches that could hold what this device is short of.
    """

    def __init__(
        self, plugin: Plugin, backend: protocols.Backend, device: Device, info: protocols.DeviceInfo
    ) -> None:
        self.plugin = plugin
        self.backend = backend
        self.device = device
        self.info = info
        self.is_host = device.kind == "cpu"
        self.is_meta = device.kind == "meta"
        self.capabilities: dict[type, Any] = {}
        self.inherited = self.has_many_streams = False
        self.default_stream: StreamState | None = None
        self.all_streams: StreamState | None = None
        self.events_with_memory: deque[StreamEvent] = deque()
        self.make_room: Callable[[], None] = lambda: None
        self.uploaded = self.downloaded = 0
        self._wrapped: WeakValueDictionary[int, StreamState] = WeakValueDictionary()
        self._handle_checked = False

    def open(self) -> None:
        """Ask for the capabilities, once. A backend may set up its runtime then, which is slow."""
        if self.capabilities:
            return
        found = protocol.capabilities_of(self.backend, self.device, self.plugin)
        self.streams: protocols.Streams | None = found[protocols.Streams]
        self.host_memory: protocols.HostMemory | None = found[protocols.HostMemory]
        self.pinning: protocols.Pinning | None = None if self.is_host else found[protocols.Pinning]
        self.adoption: protocols.Adoption | None = found[protocols.Adoption]
        self.peer: protocols.PeerCopy | None = found[protocols.PeerCopy]
        self.dlpack: protocols.DLPack | None = found[protocols.DLPack]
        self.fill: protocols.Fill | None = found[protocols.Fill]
        self.convert: protocols.Convert | None = found[protocols.Convert]
        self.convertible = frozenset(getattr(self.convert, "dtypes", DEFAULT_CONVERTIBLE))
        self.strided_copy: protocols.StridedCopy | None = found[protocols.StridedCopy]
        self.write_mapping: protocols.WriteMapping | None = found[protocols.WriteMapping]
        self.batch_copy: protocols.BatchCopy | None = found[protocols.BatchCopy]
        if self.host_memory is not None and self.info.total_bytes is None:
            self.info = dataclasses.replace(self.info, total_bytes=_host_bytes())
        if self.streams is not None:
            default = self.call_once(self.streams.default)
            self.default_stream = StreamState(self, default, default.native)
            self.all_streams = StreamState(self, self.streams, None)
        self.capabilities = found

    def capability_names(self) -> list[str]:
        return [kind.__name__ for kind, found in self.capabilities.items() if found is not None]

    def allocate(self, nbytes: int) -> protocols.StorageHandle:
        """Get new memory from the backend. The first handle is checked against the protocol."""
        handle = self.backend.allocate(self.device.index, nbytes)
        if not self._handle_checked:
            try:
                protocol.require(protocols.StorageHandle, handle, self.plugin, self.device.kind)
            except DeviceUnavailableError:
                if hasattr(handle, "free"):
                    handle.free()
                raise
            self._handle_checked = True
        return handle

    # Calls to the driver

    def call(self, function: Callable[..., T], *arguments: object) -> T:
        """Call the driver. If it runs out of memory, empty the cache and try once more."""
        return self._call(function, arguments)

    def _call(self, function: Callable[..., T], arguments: tuple[object, ...]) -> T:
        self.require_usable()
        try:
            return function(*arguments)
        except Exception as error:
            self.recover(function, error)
        return self.apply(function, arguments)

    def call_once(self, function: Callable[..., T], *arguments: object) -> T:
        return self.apply(function, arguments)

    def apply(self, function: Callable[..., T], arguments: tuple[object, ...]) -> T:
        """Do as `call_once`. Compiled code can call a method directly only if it takes a tuple."""
        self.require_usable()
        try:
            return function(*arguments)
        except StorageError:
            raise
        except Exception as error:
            raise self._translate(function, error) from error

    def call_with_user_input(self, function: Callable[..., T], arguments: tuple[object, ...]) -> T:
        """Call the driver with an object of the user's, which it may refuse."""
        try:
            return self._call(function, arguments)
        except BackendError as error:
            # A variable for the cause would make a cycle, which holds the caller's storages.
            if isinstance(error.__cause__, IndexError):
                raise OutOfBoundsError(f"{self.device}: {error.__cause__}") from error.__cause__
            if isinstance(error.__cause__, TypeError | ValueError):
                raise InvalidArgumentError(f"{self.device}: {error.__cause__}") from error.__cause__
            raise

    def recover(self, function: object, error: Exception) -> None:
        """Make room for a second try if `function` ran out of memory, or else raise its error."""
        if isinstance(error, MemoryError):
            self.make_room()
        elif isinstance(error, StorageError):
            raise error
        else:
            raise self._translate(function, error) from error

    def require_usable(self) -> None:
        if self.inherited:
            raise inherited_error(self.device)

    def _translate(self, function: object, error: Exception) -> StorageError:
        step = getattr(function, "__name__", "a call").lstrip("_")
        if isinstance(error, MemoryError):
            return OutOfMemoryError(
                f"{self.device} ran out of memory in {step}: {error}. Drop some storages."
            )
        return BackendError(f"{self.device} failed in {step}: {type(error).__name__}: {error}")

    # Streams

    def current_stream(self) -> StreamState | None:
        """Return where the work of this thread or task goes: None on a device without streams."""
        if self.inherited:
            raise inherited_error(self.device)
        if self.has_many_streams:
            for stream in entered.get():
                if stream.owner is self:
                    return stream
        return self.default_stream

    def add_stream(self, handle: protocols.Stream) -> StreamState:
        """Start to track a stream that the backend has made or wrapped."""
        default = self.default_stream
        assert default is not None
        if handle is default.handle:
            return default
        self.has_many_streams = True
        if default.open_event is not None:
            # Recorded any later, this event would also cover work that has nothing to do with it.
            default.record()
        return StreamState(self, handle, handle.native)

    def wrap_stream(self, native: object) -> StreamState:
        """Return the state of a stream of the user's."""
        if self.streams is None:
            raise InvalidArgumentError(f"{self.device} has no streams, so cannot use {native!r}.")
        stream = self._wrapped.get(id(native))
        if stream is None:
            stream = self.add_stream(self.call_with_user_input(self.streams.wrap, (native,)))
            if stream is not self.default_stream:
                stream.wrapped = native  # While it lives, no other object can take its id.
                self._wrapped[id(native)] = stream
        return stream

    def synchronize(self) -> None:
        """Wait for all work on the device."""
        self.require_usable()
        if self.default_stream is not None and self.all_streams is not None:
            self.default_stream.close_event()
            self.all_streams.synchronize()
            self.release_finished(True)

    def release_finished(self, thorough: bool) -> None:
        """Drop external memory whose work has finished: all of it, or up to the first busy one."""
        events_with_memory = self.events_with_memory
        for _ in range(len(events_with_memory)):
            try:
                event = events_with_memory.popleft()
            except IndexError:
                return
            try:
                if not event.done() and not thorough:
                    return
            finally:
                if not event.finished:
                    (events_with_memory.append if thorough else events_with_memory.appendleft)(
                        event
                    )


def _host_bytes() -> int | None:
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):
        return None
