"""Making a Storage, viewing it and cloning it."""

from __future__ import annotations

import copy

import numpy as np
import pytest

import storage_core as sc
from storage_core.testing.probe import DeviceTests
from storage_core.testing.rules import require_holds
from storage_core.testing.samples import noise


class StorageTests(DeviceTests):
    def test_a_storage_describes_itself(self) -> None:
        storage = sc.empty(10, "int16", self.device)
        assert (len(storage), storage.nbytes, storage.offset) == (10, 20, 0)
        assert (storage.dtype, storage.device) == (np.dtype("int16"), sc.Device(self.device))
        assert storage.is_cpu == (storage.device.kind == "cpu")
        assert storage.is_gpu != storage.is_cpu
        assert not storage.is_meta
        assert not storage.readonly

    def test_the_device_is_listed(self) -> None:
        assert sc.Device(self.device) in sc.devices()

    def test_a_list_keeps_its_values(self) -> None:
        storage = sc.asstorage([1.0, 2.0, 3.0], "float32", self.device)
        assert storage.tolist() == [1.0, 2.0, 3.0]
        assert storage.tobytes() == np.array([1, 2, 3], "float32").tobytes()

    def test_to_numpy_gives_an_independent_copy(self) -> None:
        storage = sc.zeros(4, "int32", self.device)
        storage.to_numpy()[:] = 7
        assert storage.tolist() == [0, 0, 0, 0]

    def test_only_cpu_memory_can_be_seen_as_an_array(self) -> None:
        storage = sc.zeros(100, "int32", self.device)
        if storage.is_gpu:
            with pytest.raises(sc.DeviceMismatchError):
                storage.numpy()
            with pytest.raises(sc.DeviceMismatchError), storage.reading():
                pass
            with pytest.raises(sc.DeviceMismatchError), storage.writing():
                pass
        host = storage.cpu()
        with host.writing() as array:
            array[99] = 5
        assert host.numpy("int32").tolist() == [0] * 99 + [5]
        with pytest.raises(sc.DTypeMismatchError) as caught:
            host.numpy("float32")
        assert (caught.value.expected, caught.value.got) == ("float32", "int32")

    def test_a_slice_is_a_window_on_the_same_memory(self) -> None:
        storage = sc.asstorage([1, 2, 3, 4, 5], "float32", self.device)
        window = storage.slice(1, 3)
        assert (window.offset, window.tolist()) == (1, [2, 3, 4])
        assert (window[1:].offset, window[-2:99].tolist()) == (2, [3, 4])
        window[1:2].fill(9)
        assert storage.tolist() == [1, 2, 9, 4, 5]

    @pytest.mark.parametrize(("offset", "length"), [(5, 10), (11, 0), (2**64 - 1, 2)])
    def test_a_slice_out_of_range_is_refused(self, offset: int, length: int) -> None:
        with pytest.raises(sc.OutOfBoundsError):
            sc.zeros(10, device=self.device).slice(offset, length)

    def test_views_are_counted(self) -> None:
        storage = self.upload(noise(3, "float32"))
        assert (storage.ref_count, storage.is_unique) == (1, True)
        view, shallow = storage.view(), copy.copy(storage)
        assert (storage.ref_count, view.ref_count) == (3, 3)
        assert not storage.is_unique
        assert not view.is_unique
        storage.copy_from([1, 2, 3])
        assert view.tolist() == shallow.tolist() == [1, 2, 3]
        del view, shallow
        assert (storage.ref_count, storage.is_unique) == (1, True)

    def test_a_view_reinterprets_the_bytes(self) -> None:
        data = noise(24)
        storage = self.upload(data)
        rule = "a view shows the same bytes as another dtype"
        require_holds(storage[2:22].view("bfloat16"), data[2:22].view("bfloat16"), rule)
        with pytest.raises(sc.ShapeMismatchError):
            storage[1:5].view("float32")

    def test_a_view_keeps_its_memory_alive(self) -> None:
        data = noise(1000)
        view = self.upload(data)[3:]
        others = [sc.zeros(1000, "uint8", self.device) for _ in range(3)]
        require_holds(view, data[3:], "a block is not reused while a view of it lives")
        assert all(other.is_unique for other in others)

    def test_a_clone_is_independent(self) -> None:
        storage = sc.asstorage([1, 2, 3], "float32", self.device)
        for clone in (storage.clone(), copy.deepcopy(storage)):
            assert storage.is_unique
            assert clone.is_unique
            assert clone.device == storage.device
            clone[:1].fill(99)
            assert (clone.tolist(), storage.tolist()) == ([99, 2, 3], [1, 2, 3])

    def test_length_zero_works_everywhere(self) -> None:
        whole = sc.full(4, 7, device=self.device)
        made = [
            sc.empty(0, device=self.device),
            sc.zeros(0, device=self.device),
            sc.full(0, 1, device=self.device),
            sc.asstorage([], "float32", self.device),
            whole.slice(4, 0),
        ]
        for storage in made:
            storage.fill(1)
            storage.copy_from(whole[2:2])
            results = [storage[:], storage.clone(), storage.cpu(), storage.to(dtype="bfloat16")]
            assert [result.tolist() for result in results] == [[]] * 4
            assert storage.tobytes() == b""
        assert whole.tolist() == [7] * 4

    @pytest.mark.parametrize("count", [2**58, 2**62, 2**70])
    def test_an_absurd_size_is_out_of_memory(self, count: int) -> None:
        with pytest.raises(sc.OutOfMemoryError):
            sc.empty(count, device=self.device)

    @pytest.mark.parametrize("count", [-1, 2.5])
    def test_a_size_must_be_a_natural_number(self, count: int) -> None:
        with pytest.raises(sc.InvalidArgumentError):
            sc.empty(count, device=self.device)
