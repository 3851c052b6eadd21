"""Streams and events.

Every call names its stream, so CuPy's current stream is never read or changed.
"""

from __future__ import annotations

import sys
from collections import deque
from typing import Any

import numpy as np

from storage_core_gpu.runtime import cupy_api
from storage_core_gpu.runtime.cupy_api import Status
from storage_core_gpu.runtime.device import Device

# A stream's handle is a pointer, which the driver follows unchecked. None lies in the first page.
_LOWEST_HANDLE = 4096


def _hidden_from_collector(resource: object) -> object:
    """Return a holder that keeps `resource` from being finalized until the holder is freed.

    The collector finalizes everything in a dead cycle, even the events and streams that a dying
    storage then hands back to its pool. It cannot see inside a NumPy array.
    """
    holder = np.empty((), object)
    holder[()] = resource
    return holder


def _stream_class(device: Device) -> type[cupy_api.Stream]:
    """Return a class of CuPy streams that are destroyed on `device`, whoever drops them last.

    CuPy's own uses the thread's current device, which can make a context on another GPU.
    """

    def destroy(stream: cupy_api.Stream, is_finalizing: Any = sys.is_finalizing) -> None:
        if not is_finalizing():
            device.call(device.cuda.Stream.__del__, stream)

    return type("Stream", (device.cuda.Stream,), {"__del__": destroy})


class _Loan:
    """Gives an event handle back for reuse, so that dropping an event never calls the driver."""

    __slots__ = ("_handle", "_spares")

    def __init__(self, handle: int, spares: deque[int]) -> None:
        self._handle = handle
        self._spares = spares

    def __del__(self) -> None:
        self._spares.append(self._handle)


class CudaEvent:
    """A point in a stream. Any device may wait for it."""

    __slots__ = ("_device", "_loan", "handle")

    def __init__(self, device: Device, spares: deque[int]) -> None:
        self._device, runtime = device, device.runtime
        try:
            # Recording a handle again does not disturb the waits already queued on it.
            self.handle = spares.pop()
        except IndexError:
            self.handle = device.call(runtime.eventCreateWithFlags, runtime.eventDisableTiming)
        self._loan = _hidden_from_collector(_Loan(self.handle, spares))

    def done(self) -> bool:
        # Unlike the rest of CuPy, this returns a failure instead of raising it.
        status = self._device.call(lambda: self._device.runtime.eventQuery(self.handle))
        if status == Status.NOT_READY:
            return False
        self._device.runtime.check_status(status)
        return True

    def synchronize(self) -> None:
        self._device.call(self._device.runtime.eventSynchronize, self.handle)


class CudaStream:
    """A CuPy stream and its device, without which the default stream's handle means nothing."""

    def __init__(self, device: Device, native: cupy_api.Stream, spare_events: deque[int]) -> None:
        self.native = native
        self.handle = native.ptr
        self._device = device
        self._spare_events = spare_events
        self._holder = _hidden_from_collector(native)

    def record(self) -> CudaEvent:
        event = CudaEvent(self._device, self._spare_events)
        self._device.call(self._device.runtime.eventRecord, event.handle, self.handle)
        return event

    def wait(self, event: CudaEvent) -> None:
        self._device.call(self._device.runtime.streamWaitEvent, self.handle, event.handle)

    def synchronize(self) -> None:
        self._device.call(self._device.runtime.streamSynchronize, self.handle)


class CudaStreams:
    """The `Streams` capability."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._spare_events: deque[int] = deque()
        self._stream_class = _stream_class(device)
        self._legacy = self._stream(device.cuda.Stream.null)
        # The per-thread stream is another stream in each thread, while ours cross threads. CUDA
        # orders the legacy stream with all of them, so it stands in.
        self._default_handles = (0, device.runtime.streamLegacy, device.runtime.streamPerThread)

    def default(self) -> CudaStream:
        return self._legacy

    def create(self) -> CudaStream:
        return self._stream(self._device.call(self._stream_class, non_blocking=True))

    def wrap(self, native: Any) -> CudaStream:
        handle = _handle_of(native)
        if handle in self._default_handles:
            # Every device has these handles. Only torch says whose default stream it means.
            self._require_ours(getattr(native, "device_index", self._device.index))
            return self._legacy
        if handle < _LOWEST_HANDLE:
            raise ValueError(f"{handle} is not the handle of a {self._device.platform} stream")
        self._require_ours(self._device.owner_of_stream(native, handle))
        cupy_stream = self._device.cuda.Stream
        if not isinstance(native, cupy_stream):
            native = self._device.call(cupy_stream.from_external, native)
        return self._stream(native)

    def synchronize(self) -> None:
        self._device.call(self._device.runtime.deviceSynchronize)

    def _stream(self, native: cupy_api.Stream) -> CudaStream:
        return CudaStream(self._device, native, self._spare_events)

    def _require_ours(self, owner: int) -> None:
        if owner != self._device.index:
            raise ValueError(
                f"the stream belongs to {self._device.kind}:{owner}, not to {self._device}"
            )


def _handle_of(native: Any) -> int:
    """Read the CUDA stream protocol, which CuPy's own streams follow too."""
    if not hasattr(native, "__cuda_stream__"):
        raise TypeError(
            f"expected a CuPy stream or an object with __cuda_stream__, got {type(native).__name__}"
        )
    match native.__cuda_stream__():
        case (0, int(handle)) if 0 <= handle < 2**63:
            return handle
        case answer:
            raise ValueError(f"a stream must describe itself as (0, handle), got {answer!r}")
