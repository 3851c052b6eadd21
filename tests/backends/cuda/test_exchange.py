"""What crosses DLPack and the CUDA array interface. Their stream rules are in scenarios.py."""

import weakref

import numpy as np
import pytest

import storage_core as sc
from tests.backends.cuda import foreign
from tests.backends.cuda.foreign import address_of

pytestmark = pytest.mark.usefixtures("cuda")


def test_array_interface_describes_the_window_in_bytes():
    storage = sc.zeros(24, "int16", "cuda")
    interface = sc.Tensor(storage[2:], (3, 4), (1, 5), 1).__cuda_array_interface__
    assert interface["version"] == 3
    assert interface["data"] == (address_of(storage) + 6, False)
    assert (interface["shape"], interface["strides"]) == ((3, 4), (2, 10))
    assert interface["typestr"] == "<i2"


def test_array_interface_never_names_stream_zero():
    foreign.delay()
    assert sc.zeros(4, device="cuda").__cuda_array_interface__["stream"] == 1


def test_empty_storage_exports_a_null_pointer():
    assert sc.empty(0, device="cuda").__cuda_array_interface__["data"][0] == 0


def test_import_shares_the_memory_and_keeps_its_owner():
    array = foreign.Array(foreign.Buffer(12, value=7), shape=(2, 3), strides=(1, 4))
    address, owner = array.buffer.address, weakref.ref(array)
    tensor = sc.astensor(array, copy=False)
    del array
    assert (str(tensor.device), tensor.strides) == ("cuda:0", (1, 4))
    assert address_of(tensor.storage) + tensor.offset == address
    assert tensor.to_numpy().tolist() == [[7] * 3] * 2
    assert owner()
    del tensor
    sc.synchronize()
    assert not owner()


def test_read_only_import_cannot_be_written():
    buffer = foreign.Buffer(4)
    with pytest.raises(sc.ReadOnlyError):
        sc.asstorage(foreign.Array(buffer, data=(buffer.address, True))).fill(1)


def test_empty_import_with_a_null_pointer_is_an_empty_storage():
    storage = sc.asstorage(foreign.Array(foreign.Buffer(4), shape=(0,), data=(0, False)))
    assert (len(storage), storage.device.kind, storage.tolist()) == (0, "cuda", [])


@pytest.mark.usefixtures("two_devices")
def test_import_finds_the_device_from_the_address():
    storage = sc.asstorage(foreign.Array(foreign.Buffer(2, value=7, device=1)))
    assert (str(storage.device), storage.tolist()) == ("cuda:1", [7, 7])
    assert storage.__dlpack_device__() == (2, 1)


def test_import_of_a_host_address_is_refused():
    host = np.zeros(4, np.uint8)
    with pytest.raises(sc.InvalidArgumentError, match="CUDA device"):
        sc.asstorage(foreign.Array(foreign.Buffer(4), data=(host.ctypes.data, False)))


def test_stream_zero_is_refused_in_both_protocols():
    with pytest.raises(sc.StorageError, match="stream"):
        sc.asstorage(foreign.Array(foreign.Buffer(4), stream=0))
    with pytest.raises(sc.StorageError, match="stream"):
        sc.zeros(4, device="cuda").__dlpack__(stream=0)


@pytest.mark.usefixtures("two_devices")
def test_export_to_a_stream_of_another_device_is_refused():
    elsewhere = foreign.new_stream(1)
    with pytest.raises(sc.StorageError, match="cuda:1"):
        sc.zeros(4, device="cuda").__dlpack__(stream=elsewhere.ptr)


def test_export_does_not_wait_on_the_host_and_minus_one_orders_nothing(simulator):
    consumer = foreign.new_stream()
    with simulator.hold():
        storage = sc.zeros(4, device="cuda")
        storage.__dlpack__(stream=-1)
        consumer.synchronize()
        storage.__dlpack__(stream=consumer.ptr)


def test_only_an_exported_block_costs_a_device_synchronization(simulator):
    before = simulator.calls["deviceSynchronize"]
    first = address_of(sc.zeros(256, device="cuda"))
    storage = sc.zeros(256, device="cuda")
    assert address_of(storage) == first
    assert simulator.calls["deviceSynchronize"] == before

    storage.__dlpack__()
    del storage
    other = sc.zeros(256, device="cuda")
    assert address_of(other) != first or simulator.calls["deviceSynchronize"] > before


def test_exported_block_returns_to_the_pool_after_a_synchronization():
    storage = sc.zeros(256, device="cuda")
    first = address_of(storage)
    storage.__dlpack__()
    del storage
    sc.synchronize("cuda")
    assert address_of(sc.empty(256, device="cuda")) == first
