"""The `Streams` capability."""

from __future__ import annotations

import time

from storage_core.backend import Stream, Streams
from storage_core.testing.probe import DeviceTests, Probe
from storage_core.testing.rules import require, require_bits, require_error
from storage_core.testing.samples import MIB, noise
from storage_core.testing.threads import HUNG_AFTER_SECONDS


class Relay:
    """Data on its way from the host through two blocks and back, to show the order of work."""

    def __init__(self, probe: Probe) -> None:
        self._data = noise(probe.affordable(MIB))
        self._result = ~self._data
        self._first, self._second = probe.filled(self._result), probe.filled(self._result)

    def send(self, stream: Stream) -> None:
        self._first.write(0, self._data.data, stream)
        self._second.copy_from(0, self._first, 0, self._data.nbytes, stream)

    def receive(self, stream: Stream) -> None:
        self._second.read(0, self._result.data, stream)

    def require_arrival(self, rule: str, *streams: Stream) -> None:
        """Check the result as it is now, then let the streams finish with the host's buffers."""
        __tracebackhide__ = True
        result = self._result.copy()
        for stream in streams:
            stream.synchronize()
        require_bits(result, self._data, rule)


class StreamTests(DeviceTests):
    def test_a_stream_runs_its_work_in_order(self, probe: Probe) -> None:
        stream, relay = probe.need(Streams).create(), Relay(probe)
        relay.send(stream)
        relay.receive(stream)
        stream.synchronize()
        relay.require_arrival("a stream runs its work in order", stream)

    def test_an_event_waits_for_the_work_before_it(self, probe: Probe) -> None:
        stream, relay = probe.need(Streams).create(), Relay(probe)
        relay.send(stream)
        relay.receive(stream)
        event = stream.record()
        event.synchronize()
        done = event.done()
        relay.require_arrival("Event.synchronize waits for the work before the event", stream)
        require(done, "an event is done once it has been waited for", f"done() gave {done!r}")

    def test_an_event_becomes_done_when_its_work_ends(self, probe: Probe) -> None:
        stream, relay = probe.need(Streams).create(), Relay(probe)
        relay.send(stream)
        relay.receive(stream)
        event, deadline = stream.record(), time.monotonic() + HUNG_AFTER_SECONDS
        while not (done := event.done()) and time.monotonic() < deadline:
            time.sleep(0.001)
        if not done:
            stream.synchronize()
        relay.require_arrival("an event is done only when the work before it has ended", stream)
        rule = "an event completes without any further call on its stream"
        require(done, rule, f"it was not done after {HUNG_AFTER_SECONDS} s")

    def test_a_stream_waits_for_an_event_of_another(self, probe: Probe) -> None:
        streams = probe.need(Streams)
        producer, consumer, relay = streams.create(), streams.create(), Relay(probe)
        relay.send(producer)
        consumer.wait(producer.record())
        relay.receive(consumer)
        consumer.synchronize()
        relay.require_arrival("Stream.wait holds later work back until the event", producer)

    def test_a_stream_waits_for_an_event_of_another_device(
        self, probe: Probe, sibling: Probe
    ) -> None:
        here, there = probe.need(Streams).create(), sibling.need(Streams).create()
        relay = Relay(sibling)
        relay.send(there)
        relay.receive(there)
        here.wait(there.record())
        here.record().synchronize()
        relay.require_arrival("Stream.wait takes an event from any device of the backend", there)

    def test_the_device_can_be_synchronized(self, probe: Probe) -> None:
        streams = probe.need(Streams)
        work = [(streams.create(), Relay(probe)) for _ in range(2)]
        for stream, relay in work:
            relay.send(stream)
            relay.receive(stream)
        streams.synchronize()
        for stream, relay in work:
            relay.require_arrival("Streams.synchronize waits for every stream", stream)

    def test_a_wrapped_stream_is_the_same_queue(self, probe: Probe) -> None:
        streams = probe.need(Streams)
        original, relay = streams.create(), Relay(probe)
        wrapped = streams.wrap(original.native)
        relay.send(original)
        relay.receive(wrapped)
        wrapped.synchronize()
        relay.require_arrival("wrap queues work on the stream that it is given", original)

    def test_wrap_refuses_what_is_not_a_stream(self, probe: Probe) -> None:
        streams = probe.need(Streams)
        rule = "wrap raises TypeError or ValueError for anything but a stream"
        with require_error(rule, TypeError, ValueError):
            streams.wrap(object())
