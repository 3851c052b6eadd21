"""What a Storage does on the host, and what it makes of each kind of data."""

import array
import copy
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import storage_core as sc

bounds = st.none() | st.integers(-12, 12) | st.sampled_from([-(2**70), 2**70])


def test_the_default_is_float32_on_cpu():
    for storage in (sc.empty(2), sc.zeros(2), sc.full(2, 1)):
        assert (storage.dtype, storage.device) == (np.float32, sc.Device("cpu"))


@given(bounds, bounds, bounds, bounds)
def test_subscripts_clamp_like_those_of_a_list(a, b, c, d):
    values = list(range(10))
    window = sc.asstorage(values)[a:b][c:d:1]
    assert window.tolist() == values[a:b][c:d]
    assert window.offset == (window.tolist() or [window.offset])[0] <= 10


def test_offset_counts_elements_of_the_views_dtype():
    window = sc.zeros(16, "int32").slice(4, 8).slice(2, 4)
    assert [window.view(dtype).offset for dtype in (None, "uint8", "int64")] == [6, 24, 3]


def test_copy_is_a_view_and_deepcopy_a_clone():
    storage = sc.asstorage([1, 2, 3])[1:]
    shallow, deep = copy.copy(storage), copy.deepcopy(storage)
    storage.fill(0)
    assert (shallow.tolist(), shallow.offset) == ([0, 0], 1)
    assert (deep.tolist(), deep.offset, deep.is_unique) == ([2, 3], 0, True)


@pytest.mark.parametrize(
    "holder", [sc.Storage.view, sc.Storage.numpy, sc.astensor, np.from_dlpack, np.asarray]
)
def test_each_view_tensor_and_export_is_counted(holder):
    storage = sc.zeros(4)
    held = [holder(storage), holder(storage)]
    assert (storage.ref_count, storage.is_unique) == (3, False)
    held.clear()
    assert (storage.ref_count, storage.is_unique) == (1, True)


def test_operations_leave_the_count_as_it_was():
    storage = sc.zeros(4)
    storage.copy_from(storage.clone())
    with storage.writing():
        copies = storage.to_numpy(), storage.to(dtype="int8")
    assert storage.is_unique
    assert [result.tolist() for result in copies] == [[0] * 4] * 2


def test_imported_memory_is_never_unique():
    storage = sc.asstorage(np.zeros(4))
    assert (storage.ref_count, storage.is_unique) == (1, False)
    assert storage.clone().is_unique
    assert sc.asstorage(np.zeros(4), copy=True).is_unique


@pytest.mark.parametrize("dtype", [None, "float32"])
def test_a_storage_made_from_a_list_is_ours(dtype):
    before = sc.memory_stats("cpu")
    storage = sc.asstorage([1.0, 2.0], dtype)
    after = sc.memory_stats("cpu")
    assert storage.is_unique
    assert after.hits + after.misses > before.hits + before.misses


@pytest.mark.parametrize(
    ("data", "dtype", "values"),
    [
        ([1, 2], "int64", [1, 2]),
        ([1, 2.5], "float64", [1, 2.5]),
        ([True, False], "bool", [True, False]),
        ([1j], "complex128", [1j]),
        ([], "float64", []),
        ([[1, 2], [3, 4]], "int64", [1, 2, 3, 4]),
        (b"\x01\xff", "uint8", [1, 255]),
        (b"", "uint8", []),
        (bytearray(b"\x07"), "uint8", [7]),
        (array.array("h", [-1, 2]), "int16", [-1, 2]),
        (memoryview(b"abcd")[::2], "uint8", [97, 99]),
        (np.array(5, "int8"), "int8", [5]),
    ],
)
def test_data_keeps_its_own_dtype(data, dtype, values):
    storage = sc.asstorage(data)
    assert (storage.dtype, storage.tolist()) == (np.dtype(dtype), values)


def test_dtype_converts_bytes_and_view_reinterprets_them():
    assert sc.asstorage(b"\x01\x01", "uint16").tolist() == [1, 1]
    assert sc.asstorage(b"\x01\x01", copy=True).view("uint16").tolist() == [257]


def test_a_list_takes_the_targets_dtype_without_losing_digits():
    storage = sc.empty(2, "uint64")
    storage.copy_from([2**64 - 1, 1])
    assert storage.tolist() == [2**64 - 1, 1]


@pytest.mark.parametrize(("mode", "shares"), [(None, True), (False, True), (True, False)])
@pytest.mark.parametrize("wrap", [np.asarray, memoryview, sc.asstorage, sc.astensor])
def test_copy_means_what_it_does_in_the_array_api(wrap, mode, shares):
    data = np.arange(6.0).reshape(2, 3)
    assert np.shares_memory(sc.asstorage(wrap(data), copy=mode).numpy(), data) == shares


@pytest.mark.parametrize(
    "data",
    [
        [1.0, 2.0, 3.0],
        np.array([1, 2, 3], ">f4"),
        np.array([1.0, 0, 2, 0, 3])[::2],
        np.array([3.0, 2, 1])[::-1],
        np.frombuffer(b"\0" + np.array([1.0, 2, 3]).tobytes(), offset=1),
    ],
    ids=["list", "big-endian", "stepped", "reversed", "misaligned"],
)
def test_what_cannot_be_shared_is_copied_or_refused(data):
    storage = sc.asstorage(data)
    assert (storage.tolist(), storage.readonly) == ([1, 2, 3], False)
    with pytest.raises(sc.CopyRequiredError):
        sc.asstorage(data, copy=False)


def test_read_only_memory_stays_so_through_every_view():
    storage = sc.asstorage(bytes(8))
    views = [storage[1:], storage.slice(0, 0), storage.view("int8"), copy.copy(storage)]
    for view in [storage, *views, sc.astensor(storage).storage, sc.asstorage(storage.numpy())]:
        assert view.readonly
        assert not view.numpy().flags.writeable
        for write in (
            lambda view: view.fill(1),
            lambda view: view.copy_from([1] * len(view)),
            lambda view: view.writing().__enter__(),
            lambda view: view.native(write=True).__enter__(),
        ):
            with pytest.raises(sc.ReadOnlyError):
                write(view)
    assert not storage.clone().readonly
    assert storage.to_numpy().flags.writeable


@pytest.mark.parametrize("count", [7, 3_000_001])
@pytest.mark.parametrize("forwards", [True, False])
@pytest.mark.parametrize("wrap", [sc.asstorage, np.asarray])
def test_two_imports_of_one_array_are_seen_to_overlap(wrap, forwards, count):
    data = np.arange(count + 1, dtype="int32")
    target, source = (data[1:], data[:-1]) if forwards else (data[:-1], data[1:])
    expected = source.copy()
    sc.asstorage(target).copy_from(wrap(source))
    assert np.array_equal(target, expected)


@pytest.mark.parametrize("ours", [True, False])
def test_a_storage_can_be_reversed_onto_itself_through_an_array(ours):
    data = np.arange(100_001)
    storage = sc.asstorage(data, copy=ours)
    storage.copy_from((storage.numpy() if ours else data)[::-1])
    assert np.array_equal(storage.numpy(), np.arange(100_001)[::-1])


def test_an_import_keeps_its_array_alive_and_no_longer():
    data = np.arange(4)
    alive, window = weakref.ref(data), sc.asstorage(data)[2:]
    del data
    assert window.tolist() == [2, 3]
    assert alive() is not None
    del window
    assert alive() is None


def test_repr_describes_without_reading():
    text = repr(sc.empty(2**40, "int8", "meta"))
    assert all(word in text for word in (str(2**40), "int8", "meta"))
