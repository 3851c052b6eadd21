"""Copies within a device and between devices, from one thread and from several."""

from __future__ import annotations

from functools import partial

import numpy as np
import pytest

import storage_core as sc
from storage_core.testing.probe import DeviceTests, Probe
from storage_core.testing.rules import require_holds
from storage_core.testing.samples import MIB, noise
from storage_core.testing.threads import together


class CopyTests(DeviceTests):
    def test_copy_from_takes_a_storage_or_a_list(self) -> None:
        target = sc.zeros(3, "float32", self.device)
        target.copy_from(sc.asstorage([1, 2, 3], "float32", self.device))
        assert target.tolist() == [1, 2, 3]
        target.copy_from([4, 5, 6])
        assert target.tolist() == [4, 5, 6]

    def test_a_refused_copy_changes_nothing(self) -> None:
        target = sc.full(3, 7, "float32", self.device)
        with pytest.raises(sc.ShapeMismatchError):
            target.copy_from(sc.zeros(4, "float32", self.device))
        with pytest.raises(sc.DTypeMismatchError):
            target.copy_from(sc.zeros(3, "int32", self.device))
        with pytest.raises(sc.MetaStorageError):
            target.copy_from(sc.empty(3, "float32", "meta"))
        assert target.tolist() == [7, 7, 7]

    @pytest.mark.parametrize("dtype", ["uint8", "float32"])
    @pytest.mark.parametrize("count", [7, 30_001])
    def test_an_overlapping_copy_acts_like_memmove(self, dtype: str, count: int) -> None:
        data = noise(count + 1, dtype)
        storage = self.upload(data)
        head, tail = slice(0, count), slice(1, count + 1)
        for target, source in [(tail, head), (head, tail), (tail, tail)]:
            storage[target].copy_from(storage[source])
            data[target] = data[source].copy()
            require_holds(storage, data, "an overlapping copy acts as through a temporary")

    def test_disjoint_slices_of_one_storage_can_be_copied(self) -> None:
        storage = sc.asstorage([1, 2, 3, 4, 5, 6, 7], "int8", self.device)
        storage[:3].copy_from(storage[3:6])
        assert storage.tolist() == [4, 5, 6, 4, 5, 6, 7]

    def test_to_copies_only_when_it_must(self) -> None:
        storage = sc.full(3, 1, "float32", self.device)
        assert storage.to(self.device) is storage
        assert storage.to(self.device, "float32") is storage
        storage.to(self.device, copy=True).fill(2)
        assert storage.tolist() == [1, 1, 1]

    def test_a_window_goes_to_the_host_and_back(self, probe: Probe) -> None:
        data = noise(probe.affordable(5 * MIB + 3))
        there = sc.asstorage(data)[1:].to(self.device)
        back = there[2:].cpu()
        assert (there.device, back.device) == (sc.Device(self.device), sc.Device("cpu"))
        require_holds(back, data[3:], "a round trip through the device keeps every bit")

    def test_a_window_goes_to_a_sibling_device_and_back(self, probe: Probe) -> None:
        sibling, data = probe.siblings()[0], noise(probe.affordable(MIB) // 2 + 1, "bfloat16")
        here = self.upload(data)
        there = here[3:].to(sibling)
        assert there.device == sc.Device(sibling)
        require_holds(there, data[3:], "a move between devices keeps every bit")
        here[1:6].copy_from(there[5:10])
        data[1:6] = data[8:13]
        require_holds(here, data, "a copy between devices changes exactly its window")

    def test_two_threads_can_copy_in_opposite_directions(self) -> None:
        a, b = (sc.full(1001, value, "int16", self.device) for value in (1, 2))

        def copy_repeatedly(target: sc.Storage, source: sc.Storage) -> None:
            for _ in range(30):
                target.copy_from(source)

        together(partial(copy_repeatedly, a, b), partial(copy_repeatedly, b, a))
        assert {*a.tolist(), *b.tolist()} in ({1}, {2})

    def test_threads_can_change_neighbouring_elements(self) -> None:
        data = np.arange(1, 97, dtype="uint8")
        storage, source = sc.zeros(len(data), "uint8", self.device), self.upload(data)

        def put(index: int) -> None:
            element = storage.slice(index, 1)
            if index % 3 == 0:
                element.fill(int(data[index]))
            else:
                element.copy_from((data if index % 3 == 1 else source)[index : index + 1])

        for word in range(0, len(data), 4):
            together(*(partial(put, word + byte) for byte in range(4)))
        require_holds(storage, data, "threads may change neighbouring elements at the same time")
