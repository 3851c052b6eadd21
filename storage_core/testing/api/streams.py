"""Streams, pinned memory and non-blocking copies, which are safe on every backend."""

from __future__ import annotations

import storage_core as sc
from storage_core.backend import Pinning, Streams
from storage_core.testing.probe import DeviceTests, Probe
from storage_core.testing.rules import require_bits, require_holds
from storage_core.testing.samples import MIB, noise

COUNT = 100_003


class TransferOrderTests(DeviceTests):
    def test_work_goes_to_the_current_stream(self, probe: Probe) -> None:
        probe.need(Streams)
        storage, stream = sc.zeros(4, device=self.device), sc.stream(self.device)
        with stream, storage.native(write=True) as inside:
            assert inside.stream == stream.native
        with storage.native(write=True) as outside:
            assert outside.stream != stream.native
        with sc.stream(self.device, native=stream.native), storage.native(write=True) as wrapped:
            assert wrapped.stream == stream.native

    def test_a_read_on_one_stream_follows_a_write_on_another(self) -> None:
        data = noise(COUNT)
        source, middle = self.upload(data), sc.zeros(COUNT, "uint8", self.device)
        with sc.stream(self.device):
            middle.copy_from(source)
        with sc.stream(self.device):
            result = middle.clone()
        require_holds(result, data, "a read is ordered after earlier writes on any stream")

    def test_a_write_on_one_stream_follows_a_read_on_another(self) -> None:
        data = noise(COUNT)
        storage, writer = self.upload(data), sc.stream(self.device)
        with sc.stream(self.device):
            clone = storage.clone()
        with writer:
            storage.fill(0)
        writer.synchronize()
        require_holds(clone, data, "a write is ordered after earlier reads on any stream")

    def test_a_block_is_not_reused_while_a_read_is_pending(self) -> None:
        data = noise(COUNT)
        storage, writer = self.upload(data), sc.stream(self.device)
        with sc.stream(self.device):
            clone = storage.clone()
        del storage
        with writer:
            sc.full(COUNT, 1, "uint8", self.device)
        writer.synchronize()
        require_holds(clone, data, "a dropped block is reused only after its pending work")

    def test_pinned_memory_is_host_memory(self, probe: Probe) -> None:
        can_pin, data = probe.context.capabilities[Pinning] is not None, noise(33, "int16")
        zeros = sc.zeros(33, "int16", pinned_for=self.device)
        pinned = sc.asstorage(data).pin(self.device)
        for storage in (zeros, pinned):
            assert storage.is_cpu
            assert storage.is_pinned == can_pin
        assert zeros.tolist() == [0] * 33
        require_holds(pinned, data, "pin keeps every bit")
        if can_pin:
            assert pinned.pin(self.device) is pinned
            assert sc.memory_stats(self.device).pinned_bytes >= 2 * data.nbytes

    def test_an_upload_through_pinned_staging_keeps_every_bit(self, probe: Probe) -> None:
        data = noise(probe.affordable(3 * MIB + 1))
        storage = sc.asstorage(data, device=self.device, pinned=True)
        require_holds(storage, data, "a staged upload keeps every bit")

    def test_an_array_can_be_overwritten_after_a_non_blocking_upload(self) -> None:
        data, target = noise(COUNT), sc.empty(COUNT, "uint8", self.device)
        source = data.copy()
        target.copy_from(source, non_blocking=True)
        source[:] = 0
        require_holds(target, data, "a non-blocking upload takes the source as it was")

    def test_pinned_memory_can_be_overwritten_after_a_non_blocking_upload(self) -> None:
        data, rule = noise(COUNT), "a non-blocking upload takes the source as it was"
        source = sc.empty(COUNT, "uint8", pinned_for=self.device)
        target = sc.zeros(COUNT, "uint8", self.device)
        source.copy_from(data)
        target.copy_from(source, non_blocking=True)
        source.fill(0)
        require_holds(target, data, rule)

        exported = source.numpy()
        exported[:] = ~data
        target.copy_from(source, non_blocking=True)
        exported[:] = 0
        require_holds(target, ~data, rule)

    def test_a_non_blocking_download_is_safe_to_read_at_once(self) -> None:
        data, rule = noise(COUNT), "reading the target of a download waits for it"
        source = self.upload(data)
        target = sc.zeros(COUNT, "uint8", pinned_for=self.device)
        with sc.stream(self.device):
            target.copy_from(source, non_blocking=True)
            moved = source.to("cpu", non_blocking=True)
        with target.reading() as array:
            require_bits(array, data, rule)
        require_bits(moved.numpy(), data, rule)
