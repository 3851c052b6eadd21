"""The array API's rules for DLPack, as producer and as consumer."""

import weakref

import numpy as np
import pytest

import storage_core as sc
from tests.interop.capsules import COPIED, READ_ONLY, OldProducer, Producer, read
from tests.support.parts import need_device

VERSIONED = {"max_version": (1, 0)}


@pytest.fixture(params=["opencl:0", "wgpu:0", "cuda:0"])
def on_device(request):
    return sc.astensor([[1, 2], [3, 4]], "int32", need_device(request.param))


@pytest.mark.parametrize(
    ("version", "name"),
    [
        (None, "dltensor"),
        ((0, 8), "dltensor"),
        ((1, 0), "dltensor_versioned"),
        ((2, 5), "dltensor_versioned"),
    ],
)
def test_the_capsule_is_of_a_version_that_the_consumer_reads(version, name):
    assert f'"{name}"' in repr(sc.zeros(2).__dlpack__(max_version=version))


def test_the_capsule_points_at_the_first_element():
    window = sc.zeros(8, "float8_e5m2")[3:]
    capsule = window.__dlpack__(**VERSIONED, dl_device=window.__dlpack_device__(), copy=False)
    assert read(capsule, "major", "minor", "flags") == (1, 1, 0)
    assert read(capsule, "data", "byte_offset") == (window.numpy().ctypes.data, 0)
    assert read(capsule, "device_type", "device_id", "code", "bits", "lanes") == (1, 0, 12, 8, 1)


def test_an_empty_export_has_a_null_pointer():
    assert read(sc.zeros(8)[3:3].__dlpack__(**VERSIONED), "data") == (0,)


def test_a_requested_copy_is_independent_writable_and_flagged():
    storage = sc.asstorage(b"abc")
    assert read(storage.__dlpack__(**VERSIONED, copy=True), "flags") == (COPIED,)
    copy = np.from_dlpack(storage, copy=True)
    assert copy.tobytes() == b"abc"
    assert not np.shares_memory(copy, storage.numpy())


def test_read_only_memory_is_shared_with_its_flag():
    storage = sc.asstorage(b"abc")
    assert read(storage.__dlpack__(**VERSIONED), "flags") == (READ_ONLY,)
    assert not np.from_dlpack(storage, copy=False).flags.writeable


def test_read_only_memory_is_never_shared_in_an_unversioned_capsule():
    storage = sc.asstorage(b"abc")
    with pytest.raises(BufferError, match="read-only"):
        storage.__dlpack__(copy=False)
    copy = np.from_dlpack(OldProducer(storage))
    assert copy.tobytes() == b"abc"
    assert not np.shares_memory(copy, storage.numpy())


def test_a_negative_stride_is_exported_as_a_flagged_copy_or_not_at_all():
    backwards = sc.astensor([1, 2, 3])[::-1]
    assert read(backwards.__dlpack__(**VERSIONED), "flags") == (COPIED,)
    assert np.from_dlpack(backwards).tolist() == [3, 2, 1]
    with pytest.raises(BufferError, match="negative stride"):
        backwards.__dlpack__(copy=False)


def test_a_negative_stride_on_an_axis_of_one_needs_no_copy():
    tensor = sc.Tensor(sc.asstorage([1, 2, 3]), (1, 2), (-1, 2))
    array = np.from_dlpack(tensor, copy=False)
    assert array.tolist() == [[1, 3]]
    assert min(array.strides) >= 0


def test_device_memory_is_downloaded_only_for_a_consumer_that_asks(on_device):
    downloaded = sc.memory_stats(on_device.device).downloaded_bytes
    with pytest.raises((BufferError, RuntimeError)):
        np.from_dlpack(on_device)
    with pytest.raises(sc.CopyRequiredError, match=str(on_device.device)):
        np.from_dlpack(on_device, device="cpu", copy=False)
    assert sc.memory_stats(on_device.device).downloaded_bytes == downloaded

    assert np.from_dlpack(on_device.T, device="cpu").tolist() == [[1, 3], [2, 4]]
    capsule = on_device.__dlpack__(**VERSIONED, dl_device=(1, 0))
    assert read(capsule, "device_type", "flags") == (1, COPIED)


@pytest.mark.parametrize(("device", "code"), [("opencl:0", 4), ("wgpu:0", 15)])
@pytest.mark.parametrize("copy", [None, True, False])
def test_a_handle_that_is_no_address_is_never_exported(device, code, copy):
    storage = sc.zeros(2, device=need_device(device))
    assert storage.__dlpack_device__() == (code, 0)
    assert not hasattr(storage, "__cuda_array_interface__")
    with pytest.raises(BufferError, match="native"):
        storage.__dlpack__(copy=copy)


def test_a_reversed_cuda_tensor_is_packed_on_its_device():
    backwards = sc.astensor([1, 2, 3], device=need_device("cuda:0"))[::-1]
    imported = sc.from_dlpack(Producer(backwards, (2, 0)))
    assert (imported.device, imported.strides) == (backwards.device, (1,))
    assert imported.to_numpy().tolist() == [3, 2, 1]


@pytest.mark.parametrize("device", ["opencl:0", "cuda:0"])
def test_pinned_memory_is_exported_as_plain_host_memory_once_its_download_has_ended(device):
    pinned = sc.zeros(4, "int8", pinned_for=need_device(device))
    pinned.copy_from(sc.full(4, 7, "int8", device), non_blocking=True)
    assert pinned.__dlpack_device__() == (1, 0)
    assert np.from_dlpack(pinned, copy=False).tolist() == [7] * 4


def test_meta_storage_has_nothing_to_export():
    storage = sc.empty(2, device="meta")
    for export in (storage.__dlpack__, storage.__dlpack_device__, storage.__array__):
        with pytest.raises(sc.MetaStorageError):
            export()


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"stream": 1}, sc.InvalidArgumentError),
        ({"stream": "default"}, sc.InvalidArgumentError),
        ({"max_version": 1}, sc.InvalidArgumentError),
        ({"dl_device": "cpu"}, sc.InvalidArgumentError),
        ({"dl_device": (2, 0)}, sc.CopyRequiredError),
    ],
)
def test_a_request_that_cannot_be_met_is_refused_and_holds_nothing(options, error):
    storage = sc.zeros(2)
    with pytest.raises(error):
        storage.__dlpack__(**options)
    assert storage.is_unique


def test_an_import_asks_for_the_newest_version_and_passes_on_a_ban_on_copies():
    producer = Producer(np.arange(3))
    sc.from_dlpack(producer)
    sc.from_dlpack(producer, copy=False)
    assert producer.requests == [{"max_version": (1, 1)}, {"max_version": (1, 1), "copy": False}]


def test_an_import_from_an_old_producer_is_shared_and_read_only():
    array = np.arange(3)
    tensor = sc.from_dlpack(OldProducer(array), copy=False)
    assert np.shares_memory(tensor.numpy(), array)
    assert tensor.storage.readonly
    assert not sc.from_dlpack(OldProducer(array), copy=True).storage.readonly


@pytest.mark.parametrize(
    ("fields", "values"),
    [
        ({}, [[0, 2], [4, 6]]),
        ({"byte_offset": 2}, [[1, 3], [5, 7]]),
        ({"strides": 0}, [[0, 1], [2, 3]]),
        ({"minor": 99}, [[0, 2], [4, 6]]),
        ({"device_type": 3}, [[0, 2], [4, 6]]),
    ],
)
def test_an_import_reads_the_fields_as_the_standard_defines_them(fields, values):
    array = np.arange(8, dtype="int16").reshape(2, 4)[:, ::2]
    assert sc.from_dlpack(Producer(array, **fields)).to_numpy().tolist() == values


def test_an_import_shares_negative_strides():
    array = np.arange(6).reshape(2, 3)[::-1, ::-2]
    tensor = sc.from_dlpack(array, copy=False)
    assert (tensor.strides, tensor.to_numpy().tolist()) == ((-3, -2), array.tolist())


def test_an_import_can_go_straight_to_a_device(on_device):
    tensor = sc.from_dlpack(np.arange(4).reshape(2, 2).T, device=on_device.device)
    assert (tensor.device, tensor.to_numpy().tolist()) == (on_device.device, [[0, 2], [1, 3]])
    with pytest.raises(sc.CopyRequiredError):
        sc.from_dlpack(np.arange(4), device=on_device.device, copy=False)


def test_a_producer_on_an_unknown_device_is_asked_for_a_host_copy_if_the_host_is_wanted():
    metal = Producer(np.arange(3), (8, 0))
    with pytest.raises(sc.DeviceUnavailableError, match="type 8"):
        sc.from_dlpack(metal)
    assert sc.from_dlpack(metal, device="cpu").to_numpy().tolist() == [0, 1, 2]
    assert metal.requests == [{"max_version": (1, 1), "dl_device": (1, 0)}]


@pytest.mark.parametrize(
    ("fields", "error"),
    [
        ({"major": 2}, sc.InvalidArgumentError),
        ({"lanes": 4}, sc.UnsupportedDTypeError),
        ({"bits": 24}, sc.UnsupportedDTypeError),
        ({"code": 3}, sc.UnsupportedDTypeError),
        ({"ndim": -1}, sc.InvalidArgumentError),
        ({"ndim": 65}, sc.InvalidArgumentError),
        ({"shape": 0}, sc.InvalidArgumentError),
        ({"data": 0}, sc.OutOfBoundsError),
        ({"byte_offset": 2**64 - 1}, sc.OutOfBoundsError),
        ({"device_type": 8}, sc.DeviceUnavailableError),
        ({"device": None}, sc.InvalidArgumentError),
    ],
)
def test_a_capsule_that_cannot_be_used_is_refused_and_released(fields, error):
    array = np.arange(3)
    memory = weakref.ref(array)
    with pytest.raises(error):
        sc.from_dlpack(Producer(array, **fields))
    del array
    assert memory() is None


def test_a_capsule_is_consumed_only_once():
    capsule = np.arange(3).__dlpack__()
    producer = Producer(None)
    producer.__dlpack__ = lambda **options: capsule
    first = sc.from_dlpack(producer)
    with pytest.raises(sc.InvalidArgumentError, match="unused capsule"):
        sc.from_dlpack(producer)
    assert first.to_numpy().tolist() == [0, 1, 2]


@pytest.mark.parametrize("data", [[1, 2], b"ab", np.arange(2).__dlpack__()], ids=type)
def test_from_dlpack_takes_only_what_has_the_method(data):
    with pytest.raises(sc.InvalidArgumentError, match="astensor"):
        sc.from_dlpack(data)
