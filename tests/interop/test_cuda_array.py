"""What the core makes of the CUDA array interface. The plugin's tests cover streams and devices."""

import weakref

import numpy as np
import pytest

import storage_core as sc
from tests.backends.cuda import foreign
from tests.support.parts import need_device


@pytest.fixture(autouse=True)
def _cuda():
    need_device("cuda:0")


class Consumer:
    """Holds our export as another library would, and shows it through the interface alone."""

    def __init__(self, data):
        self.data, self.dtype = data, data.dtype
        self.__cuda_array_interface__ = data.__cuda_array_interface__


@pytest.mark.parametrize("dtype", ["bool", "float16", "complex128", "bfloat16", "float8_e5m2"])
def test_our_own_export_returns_as_a_view_of_the_same_dtype(dtype):
    storage = sc.zeros(6, dtype, "cuda")
    back = sc.astensor(Consumer(sc.Tensor(storage, (2, 2), (1, 3), 1)), copy=False)
    storage[4:].fill(1)
    assert (back.dtype, back.storage.offset) == (storage.dtype, 1)
    assert back.to_numpy().tolist() == [[0, 1], [0, 1]]


def test_a_negative_stride_is_imported_but_never_exported():
    storage = sc.asstorage([1, 2, 3], "uint8", "cuda")
    producer = Consumer(storage[2:])
    producer.__cuda_array_interface__.update(shape=(3,), strides=(-1,))
    backwards = sc.astensor(producer)
    assert backwards.to_numpy().tolist() == [3, 2, 1]
    with pytest.raises(BufferError, match="contiguous"):
        Consumer(backwards)


def test_read_only_memory_is_exported_with_its_flag():
    buffer = foreign.Buffer(4)
    storage = sc.from_native(buffer.address, 4, "uint8", "cuda", owner=buffer, readonly=True)
    assert storage.__cuda_array_interface__["data"] == (buffer.address, True)


def test_an_import_keeps_its_producer_although_the_address_was_once_adopted_without_one():
    array = foreign.Array(foreign.Buffer(4, value=7))
    adopted = Consumer(sc.from_native(array.buffer.address, 4, "uint8", "cuda"))
    producer, imported = weakref.ref(array), sc.asstorage(array)
    del array, adopted
    assert producer() is not None
    assert imported.tolist() == [7] * 4


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_other_devices_have_no_interface(device):
    assert not hasattr(sc.empty(2, device=device), "__cuda_array_interface__")


@pytest.mark.parametrize(
    ("fields", "error"),
    [
        ({"data": None}, sc.InvalidArgumentError),
        ({"data": (-1, False)}, sc.InvalidArgumentError),
        ({"shape": (-1,)}, sc.InvalidArgumentError),
        ({"shape": (2.0,)}, sc.InvalidArgumentError),
        ({"shape": (2**63,)}, sc.OutOfBoundsError),
        ({"strides": (1, 1)}, sc.InvalidArgumentError),
        ({"typestr": "nonsense"}, sc.InvalidArgumentError),
        ({"typestr": "|O"}, sc.UnsupportedDTypeError),
        ({"typestr": "<V2"}, sc.UnsupportedDTypeError),
        ({"typestr": ">i2", "shape": (2,)}, sc.InvalidArgumentError),
        ({"typestr": "<i2", "shape": (2,), "strides": (3,)}, sc.InvalidArgumentError),
        ({"mask": np.ones(8, bool)}, sc.InvalidArgumentError),
        ({"stream": "default"}, sc.InvalidArgumentError),
    ],
)
def test_an_interface_that_cannot_be_used_is_refused(fields, error):
    with pytest.raises(error):
        sc.astensor(foreign.Array(foreign.Buffer(8), **fields))
