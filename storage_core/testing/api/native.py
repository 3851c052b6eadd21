"""Handing the backend's own buffers to kernels, and taking theirs."""

from __future__ import annotations

import pytest

import storage_core as sc
from storage_core.backend import Adoption, DLPack, Runtime, Streams
from storage_core.testing.probe import DeviceTests, Probe
from storage_core.testing.rules import require_bits, require_holds
from storage_core.testing.samples import noise


class NativeTests(DeviceTests):
    def test_native_describes_the_window(self, probe: Probe) -> None:
        storage = sc.zeros(100, "int16", self.device)
        with storage.native(write=False) as whole, storage[3:10].native(write=False) as window:
            assert (whole.byte_offset, whole.nbytes) == (0, 200)
            assert (window.byte_offset, window.nbytes) == (6, 14)
            assert (window.stream is None) == (probe.context.capabilities[Streams] is None)

    def test_native_guards_its_window(self) -> None:
        storage = sc.zeros(4, "int8", self.device)
        with storage[:2].native(write=False):
            storage[2:].fill(1)
            with pytest.raises(sc.BorrowError):
                storage.fill(2)
        with storage[:1].native(write=True):
            storage[:1].fill(3)
        assert storage.tolist() == [3, 0, 1, 1]

    def test_runtime_is_the_backends_context(self, probe: Probe) -> None:
        runtime = probe.context.capabilities[Runtime]
        assert sc.runtime(self.device) == (None if runtime is None else runtime.context)

    def test_from_native_shares_the_buffer_and_never_frees_it(self, probe: Probe) -> None:
        probe.need(Adoption)
        data = noise(50, "int16")
        block = probe.filled(data)
        storage = sc.from_native(block.native, 40, "int16", self.device, byte_offset=6, owner=block)
        assert not storage.is_unique
        require_holds(storage, data[3:43], "from_native starts at its byte offset")

        storage.fill(7)
        data[3:43] = 7
        sc.synchronize(self.device)
        del storage
        sc.empty_cache(self.device)
        got = probe.read(block, 0, data.nbytes).view("int16")
        require_bits(got, data, "from_native writes to the buffer itself, and leaves it alive")

    def test_from_native_can_be_read_only(self, probe: Probe) -> None:
        probe.need(Adoption)
        storage = sc.from_native(probe.allocate(8).native, 8, "uint8", self.device, readonly=True)
        with pytest.raises(sc.ReadOnlyError):
            storage[1:].fill(0)

    def test_two_adoptions_of_one_buffer_can_overlap(self, probe: Probe) -> None:
        probe.need(Adoption)
        data = noise(5001)
        buffer = probe.filled(data).native
        source = sc.from_native(buffer, 5000, "uint8", self.device)
        target = sc.from_native(buffer, 5000, "uint8", self.device, byte_offset=1)
        target.copy_from(source)
        require_holds(target, data[:-1], "an overlapping copy acts as through a temporary")

    def test_dlpack_shares_the_memory(self, probe: Probe) -> None:
        if probe.context.device.kind != "cpu":
            probe.need(DLPack)
        data = noise(9, "bfloat16")
        storage = self.upload(data)
        imported = sc.from_dlpack(storage[3:])
        assert imported.device == storage.device
        storage[4:].fill(2)
        data[4:] = 2
        require_holds(imported, data[3:], "DLPack shares memory without a copy")
