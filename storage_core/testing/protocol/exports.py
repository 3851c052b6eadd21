"""An export through DLPack is ordered after the work that is still queued on its memory.

The suite plays the consumer: it takes the address from the capsule, and reads it through the
backend's own handle, so the core cannot order that read.
"""

from __future__ import annotations

from contextlib import nullcontext

import storage_core as sc
from storage_core._interop import addresses, capsules
from storage_core.backend import Adoption, DLPack, Stream, StreamObjects, Streams
from storage_core.testing.probe import DeviceTests, Probe
from storage_core.testing.rules import require_bits
from storage_core.testing.samples import MIB, noise

_TAIL = 4096
_COPIES = 24
"""How many copies keep the producer busy, so that an early read comes before its last one."""


def require_ordered_export(
    probe: Probe, argument: object, consumer: Stream | None, rule: str
) -> None:
    """Export memory with `stream=argument`, and read it once `consumer`, if any, is idle."""
    device, data = probe.context.device, noise(probe.affordable(4 * MIB))
    fresh, stale = (sc.asstorage(values, device=device, copy=True) for values in (data, ~data))
    target = stale.clone()
    # Work on the default stream and on another can reach the consumer by different routes.
    for producer in (nullcontext(), sc.stream(device)):
        target.copy_from(stale)
        sc.synchronize(device)
        with producer:
            for source in [stale] * _COPIES + [fresh]:
                target.copy_from(source, non_blocking=True)
        contents, _owner = capsules.consume(target.__dlpack__(stream=argument))
        if consumer is not None:
            consumer.synchronize()
        tail = data[-_TAIL:]
        address = contents.address + data.nbytes - tail.nbytes
        got = probe.read(probe.need(Adoption).adopt(address, tail.nbytes), 0, tail.nbytes)
        sc.synchronize(device)
        require_bits(got, tail, rule)


class ExportTests(DeviceTests):
    def test_an_export_holds_back_the_consumers_stream(self, probe: Probe) -> None:
        dlpack, objects = probe.need(DLPack), probe.context.capabilities[StreamObjects]
        consumer = probe.need(Streams).create()
        name = dlpack.stream_number if objects is None else objects.stream_argument
        rule = "an export makes the stream that the consumer names wait for the producer's work"
        require_ordered_export(probe, name(consumer), consumer, rule)

    def test_an_export_holds_back_a_consumer_that_names_no_stream(self, probe: Probe) -> None:
        dlpack, objects = probe.need(DLPack), probe.context.capabilities[StreamObjects]
        if addresses.waits_on_host(probe.context) or dlpack.dl_device[0] == addresses.ONE_API:
            rule = "with no shared default stream, an export waits on the host: declare HostWait"
            require_ordered_export(probe, None, None, rule)
        else:
            default = (dlpack.numbered_stream if objects is None else objects.named_stream)(None)
            rule = "an export with stream=None makes one default stream wait, or needs HostWait"
            require_ordered_export(probe, None, default, rule)
