"""A command queue, and what the host must keep or do until the work on it has ended.

A queue whose work has failed stays failed. OpenCL does not say what such a queue does next, and
an error that was reported only once could miss the thread whose data it spoiled.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count, starmap
from operator import setitem

import numpy as np
import pyopencl as cl
from pyopencl import _cl

from storage_core_opencl.mapping import Mapping
from storage_core_opencl.relay import Relay, Step

_COMPLETE = cl.command_execution_status.COMPLETE  # Pending states are above it, errors below.
_FEW_COPIES = 16


class Queue:
    """An in-order queue, which must stay alive while it has work: see `keep`."""

    def __init__(self, native: cl.CommandQueue) -> None:
        # A reference of our own still works after the user's `with queue:` block has ended.
        self.native = cl.CommandQueue.from_int_ptr(native.int_ptr)
        self.context = native.context
        self._copies: deque[tuple[cl.Event, int]] = deque()
        self._numbers = count()  # Of the copies and the events, in order.
        self._failures: set[str] = set()
        self._relay = Relay()
        self._last_foreign_wait: cl.UserEvent | None = None

    def keep(
        self, enqueue: Callable[..., cl.Event], buffer: cl.Buffer, host: memoryview, offset: int
    ) -> None:
        """Queue a host copy, and keep its NannyEvent, and with it `host`, until the copy ends.

        Dropping one any earlier blocks with the GIL held, so that no gate could be opened. So it
        passes through no Python code, such as `cl.enqueue_copy`, where Ctrl-C could drop it.
        """
        copies = starmap(enqueue, [(self.native, buffer, host, offset, None, False)])
        self._copies.extend(zip(copies, self._numbers, strict=False))
        if len(self._copies) > _FEW_COPIES:  # The program may never wait for any of them.
            self._drop_ended_copies()

    def upload(self, buffer: cl.Buffer, offset: int, source: memoryview) -> None:
        """Queue a copy from the host.

        A driver may read the source at once. So while another context may still be filling it, the
        relay thread copies it into a mapping of the buffer when its turn comes.
        """
        if self._last_foreign_wait is None or self._has_ended(self._last_foreign_wait):
            self.keep(_cl._enqueue_write_buffer, buffer, source, offset)
            return
        elements = np.frombuffer(source, np.uint8)
        mapping = Mapping(self.native, buffer, offset, source.nbytes, write=True)
        try:
            self._in_turn([mapping.mapped.wait, partial(setitem, mapping.array, ..., elements)])
        finally:
            mapping.unmap()

    def download(self, buffer: cl.Buffer, offset: int, target: memoryview) -> None:
        self.keep(_cl._enqueue_read_buffer, buffer, target, offset)

    def record(self) -> Event:
        number, marker = next(self._numbers), cl.enqueue_marker(self.native)
        self.native.flush()
        return Event(self, marker, number)

    def wait(self, event: Event) -> None:
        if event.queue is self:
            return
        if event.queue.context == self.context:
            cl.enqueue_barrier(self.native, wait_for=[event.marker])
        elif not event.done():
            # OpenCL cannot wait for another context.
            gate = self._in_turn(event.queue._steps_to(event, self._relay.failures))
            self._last_foreign_wait = gate or self._last_foreign_wait

    def _steps_to(self, event: Event, failures: set[str]) -> list[Step]:
        """Wait for an event of this queue, and learn what has failed up to there."""
        copies = [copy.wait for copy, number in self._copies.copy() if number < event.number]
        learn = partial(failures.update, self._failures, self._relay.failures)
        return [event.marker.wait, *copies, learn]

    def _in_turn(self, steps: list[Step]) -> cl.UserEvent | None:
        """Hold later work behind a gate, which a thread opens once it has taken blocking steps."""
        try:
            gate = self._close_gate(steps)
        except BaseException:
            # After Ctrl-C the thread may have the steps, which later work must still follow.
            self._close_gate([])
            raise
        for step in steps if gate is None else ():
            step()
        return gate

    def _close_gate(self, steps: list[Step]) -> cl.UserEvent | None:
        gate = cl.UserEvent(self.context)
        # The thread gets the gate before the queue does. No gate is then left without an opener,
        # and the thread never waits for work that is behind one of its later gates.
        if not self._relay.submit(steps, then=partial(gate.set_status, _COMPLETE)):
            return None
        cl.enqueue_barrier(self.native, wait_for=[gate])
        return gate

    def reached(self, marker: cl.Event) -> bool:
        """Say whether `marker` has ended, well or not. If so, let go of the copies before it."""
        if not self._has_ended(marker):
            return False
        self._drop_ended_copies()
        return True

    def _drop_ended_copies(self) -> None:
        # No lock: a signal handler or a finalizer may come through here too.
        while self._copies:
            with suppress(IndexError, ValueError):  # Another caller has taken the copy.
                copy = self._copies[0]
                if not self._has_ended(copy[0]):
                    break
                self._copies.remove(copy)

    def _has_ended(self, command: cl.Event) -> bool:
        status = command.command_execution_status
        if status < _COMPLETE:
            self._failures.add(f"a command ended with status {status}")
        return status <= _COMPLETE

    def raise_if_failed(self) -> None:
        if self._relay.failures:
            reason = f"it waited for another device, where {min(self._relay.failures.copy())}"
            raise RuntimeError(f"an OpenCL queue has failed: {reason}")
        if self._failures:
            raise RuntimeError(f"an OpenCL queue has failed: {min(self._failures.copy())}")


class Event:
    """A marker in a queue."""

    def __init__(self, queue: Queue, marker: cl.Event, number: int) -> None:
        self.queue = queue
        self.marker = marker
        self.number = number

    def done(self) -> bool:
        if not self.queue.reached(self.marker):
            return False
        self.queue.raise_if_failed()
        return True

    def synchronize(self) -> None:
        try:
            self.marker.wait()
        finally:
            self.queue.reached(self.marker)
        self.queue.raise_if_failed()
