"""The `Streams` capability."""

from __future__ import annotations

import time
from contextlib import closing

from storage_core.backend import Stream, Streams
from storage_core.testing.probe import DeviceTests, Probe
from storage_core.testing.rules import require, require_bits, require_error
from storage_core.testing.samples import MIB, noise
from storage_core.testing.threads import HUNG_AFTER_SECONDS


class Relay:
    """Data on its way from the host through two blocks and back, to show the order of work.

    `sender` is given the way there at once, and `receiver`, if there is one yet, the way back.
    """

    def __init__(self, probe: Probe, sender: Stream, receiver: Stream | None = None) -> None:
        self._data = noise(probe.affordable(MIB))
        self._result = ~self._data
        first, self._second = probe.filled(self._result), probe.filled(self._result)
        first.write(0, self._data.data, sender)
        self._second.copy_from(0, first, 0, self._data.nbytes, sender)
        if receiver is not None:
            self.receive(receiver)

    def receive(self, stream: Stream) -> None:
        self._second.read(0, self._result.data, stream)

    def require_arrival(self, rule: str, *streams: Stream) -> None:
        """Check the result as it is now, then let the streams finish with the host's buffers."""
        result = self._result.copy()
        for stream in streams:
            stream.synchronize()
        require_bits(result, self._data, rule)


def require_one_queue(probe: Probe, sender: Stream, receiver: Stream, rule: str) -> None:
    relay = Relay(probe, sender, receiver)
    receiver.synchronize()
    relay.require_arrival(rule, sender)


class StreamTests(DeviceTests):
    def test_a_stream_runs_its_work_in_order(self, probe: Probe) -> None:
        stream = probe.need(Streams).create()
        require_one_queue(probe, stream, stream, "a stream runs its work in order")

    def test_an_event_waits_for_the_work_before_it(self, probe: Probe) -> None:
        stream = probe.need(Streams).create()
        relay = Relay(probe, stream, stream)
        event = stream.record()
        event.synchronize()
        done = event.done()
        relay.require_arrival("Event.synchronize waits for the work before the event", stream)
        require(done, "an event is done once it has been waited for", f"done() gave {done!r}")

    def test_an_event_becomes_done_when_its_work_ends(self, probe: Probe) -> None:
        stream = probe.need(Streams).create()
        relay = Relay(probe, stream, stream)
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
        producer, consumer = streams.create(), streams.create()
        relay = Relay(probe, producer)
        consumer.wait(producer.record())
        relay.receive(consumer)
        consumer.synchronize()
        relay.require_arrival("Stream.wait holds later work back until the event", producer)

    def test_a_stream_waits_for_an_event_of_another_device(self, probe: Probe) -> None:
        here = probe.need(Streams).create()
        with closing(Probe(probe.siblings()[0])) as sibling:
            there = sibling.need(Streams).create()
            relay = Relay(sibling, there, there)
            here.wait(there.record())
            here.record().synchronize()
            relay.require_arrival("Stream.wait takes an event of any device of the backend", there)

    def test_the_device_can_be_synchronized(self, probe: Probe) -> None:
        streams = probe.need(Streams)
        work = [(each, Relay(probe, each, each)) for each in (streams.create(), streams.create())]
        streams.synchronize()
        for stream, relay in work:
            relay.require_arrival("Streams.synchronize waits for every stream", stream)

    def test_a_wrapped_stream_is_the_same_queue(self, probe: Probe) -> None:
        streams = probe.need(Streams)
        original, rule = streams.create(), "wrap queues work on the stream that it is given"
        require_one_queue(probe, original, streams.wrap(original.native), rule)

    def test_wrap_refuses_what_is_not_a_stream(self, probe: Probe) -> None:
        streams = probe.need(Streams)
        rule = "wrap raises TypeError or ValueError for anything but a stream"
        with require_error(rule, TypeError, ValueError):
            streams.wrap(object())
