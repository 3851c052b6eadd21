"""The streams of one device.

A stream is only a handle on a queue. The device owns the queue until its last work has ended, so
dropping a stream never blocks, and never hides work from `Streams.synchronize`.
"""

import weakref
from contextlib import ExitStack
from dataclasses import dataclass

import pyopencl as cl

from storage_core_opencl.errors import may_run_out_of_memory
from storage_core_opencl.queues import Event, Queue


class Stream:
    """An in-order `cl.CommandQueue`, ours or the user's."""

    def __init__(self, native: cl.CommandQueue) -> None:
        self.native = native
        self.queue = Queue(native)

    @may_run_out_of_memory
    def record(self) -> Event:
        return self.queue.record()

    @may_run_out_of_memory
    def wait(self, event: Event) -> None:
        self.queue.wait(event)

    def synchronize(self) -> None:
        self.record().synchronize()


@dataclass(eq=False)
class _Entry:
    """A queue, and the stream that it may outlive."""

    queue: Queue
    stream: weakref.ref[Stream]
    last: Event | None = None

    def end(self) -> Event:
        """Mark the end of the work so far. Once the stream is dropped, that mark is the last."""
        if self.stream() is not None:
            return self.queue.record()
        self.last = self.last or self.queue.record()
        return self.last

    def is_spent(self) -> bool:
        return self.stream() is None and self.queue.reached(self.end().marker)


class Streams:
    """The `Streams` capability."""

    def __init__(self, context: cl.Context) -> None:
        self._context = context
        # Each use is one atomic step. A lock would stop a signal handler that uses the device.
        self._entries: set[_Entry] = set()

    def default(self) -> Stream:
        return self.create()

    @may_run_out_of_memory
    def create(self) -> Stream:
        return self._track(Stream(cl.CommandQueue(self._context)))

    @may_run_out_of_memory
    def wrap(self, native: object) -> Stream:
        if not isinstance(native, cl.CommandQueue):
            raise TypeError(f"expected a pyopencl.CommandQueue, not {type(native).__name__}")
        if native.context != self._context:
            raise ValueError(
                "the queue belongs to another device or context; "
                "make it with pyopencl.CommandQueue(storage_core.runtime(device))"
            )
        if native.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE:
            raise ValueError("the queue is out of order; make it without that property")
        return self._track(Stream(native))

    def synchronize(self) -> None:
        events = [entry.end() for entry in self._entries.copy()]
        # The stack runs every callback, even after one has raised for a failed queue.
        with ExitStack() as steps:
            steps.callback(self._forget_spent)
            for event in events:
                steps.callback(event.synchronize)

    def _track(self, stream: Stream) -> Stream:
        self._forget_spent()
        self._entries.add(_Entry(stream.queue, weakref.ref(stream)))
        return stream

    def _forget_spent(self) -> None:
        self._entries.difference_update([e for e in self._entries.copy() if e.is_spent()])
