"""The queues of one device, and their events.

SYCL cannot wait for a whole device, so `Streams` remembers each queue until its work has ended.
"""

from __future__ import annotations

import weakref

import dpctl


class Event:
    """A barrier after all the work on a queue so far."""

    def __init__(self, queue: dpctl.SyclQueue) -> None:
        self.context = queue.sycl_context
        self.native = queue.submit_barrier()

    def done(self) -> bool:
        status = self.native.execution_status
        if status is dpctl.event_status_type.unknown_status:
            raise RuntimeError("SYCL cannot tell whether the work has ended")
        return status is dpctl.event_status_type.complete

    def synchronize(self) -> None:
        # dpctl swallows what this wait throws, so only the status shows that it ended early.
        self.native.wait()
        if not self.done():
            raise RuntimeError("SYCL's wait failed; set DPCTL_VERBOSITY=error to see why")


class Stream:
    """A `dpctl.SyclQueue`, ours or the user's."""

    def __init__(self, native: dpctl.SyclQueue) -> None:
        self.native = native

    def record(self) -> Event:
        return Event(self.native)

    def wait(self, event: Event) -> None:
        if event.context == self.native.sycl_context:
            self.native.submit_barrier([event.native])
        else:
            event.synchronize()

    def synchronize(self) -> None:
        # Never the queue's own wait: dpctl lets its C++ exception abort the process.
        self.record().synchronize()


class Streams:
    """The `Streams` capability."""

    def __init__(self, context: dpctl.SyclContext, device: dpctl.SyclDevice) -> None:
        self._context, self._device = context, device
        # Each use of these two is one atomic step, so they need no lock.
        self._queues: dict[weakref.ref[Stream], dpctl.SyclQueue] = {}
        self._last_events: set[Event] = set()
        self._default = self.create()

    def default(self) -> Stream:
        return self._default

    def create(self) -> Stream:
        return self._track(dpctl.SyclQueue(self._context, self._device, property="in_order"))

    def wrap(self, native: object) -> Stream:
        stream = self.wrap_any(native)
        if not stream.native.is_in_order:
            raise ValueError("the queue is out of order; make it with property='in_order'")
        return stream

    def wrap_any(self, native: object) -> Stream:
        """Wrap a queue that may be out of order, which barriers can still hold back."""
        if not isinstance(native, dpctl.SyclQueue):
            raise TypeError(f"a stream is a dpctl.SyclQueue, not {type(native).__name__}")
        if (native.sycl_context, native.sycl_device) != (self._context, self._device):
            raise ValueError(
                "the queue belongs to another device or context; make it on this device, "
                "in storage_core.runtime(device)"
            )
        return self._default if native == self._default.native else self._track(native)

    def synchronize(self) -> None:
        # dpnp works on the cached queue and never names it, even for memory that we exported.
        for queue in [*self._queues.copy().values(), dpctl.get_device_cached_queue(self._device)]:
            Event(queue).synchronize()
        for event in self._last_events.copy():
            event.synchronize()
        self._forget_dropped()

    def _track(self, queue: dpctl.SyclQueue) -> Stream:
        self._forget_dropped()
        stream = Stream(queue)
        self._queues[weakref.ref(stream)] = queue
        return stream

    def _forget_dropped(self) -> None:
        """Keep of a dropped stream only its last event, and that only until it is done."""
        for stream, queue in self._queues.copy().items():
            if stream() is None:
                self._last_events.add(Event(queue))
                self._queues.pop(stream, None)
        self._last_events.difference_update([e for e in self._last_events.copy() if e.done()])
