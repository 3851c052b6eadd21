"""NumPy arrays and Python's own containers as data, and `numpy()` and `__array__` as ways out."""

import numpy as np
import pytest

import storage_core as sc
from tests.support.parts import need_device


def misaligned(values):
    return np.frombuffer(b"\0" + values.tobytes(), values.dtype, offset=1)


def field(values):
    records = np.zeros(len(values), [("value", values.dtype), ("tag", "uint8")])
    records["value"] = values
    return records["value"]


def test_array_shares_unless_a_copy_is_asked_for_or_needed():
    tensor = sc.astensor([[1, 2], [3, 4]], "bfloat16").T
    for shared in (np.asarray(tensor), np.asarray(tensor, "bfloat16", copy=False)):
        assert np.shares_memory(shared, tensor.numpy())
    for copied in (np.array(tensor), np.asarray(tensor, "float64")):
        assert not np.shares_memory(copied, tensor.numpy())
        assert copied.tolist() == [[1, 3], [2, 4]]
    with pytest.raises(sc.CopyRequiredError, match="float64"):
        np.asarray(tensor, "float64", copy=False)


@pytest.mark.parametrize("convert", [np.asarray, np.array, lambda x: sc.astensor([x])])
def test_array_never_downloads(convert):
    storage = sc.zeros(2, device=need_device("opencl:0"))
    with pytest.raises(sc.DeviceMismatchError, match="to_numpy"):
        convert(storage)


def test_numpy_checks_the_dtype_that_the_caller_expects():
    with pytest.raises(sc.DTypeMismatchError) as caught:
        sc.astensor([1], "int16").numpy("float32")
    assert (caught.value.expected, caught.value.got) == (np.float32, np.int16)


def test_an_array_of_read_only_memory_cannot_be_made_writable():
    with pytest.raises(ValueError, match="WRITEABLE"):
        sc.asstorage(b"abc").numpy().setflags(write=True)


@pytest.mark.parametrize("spoil", [misaligned, field, lambda x: x.astype(">f4")])
def test_an_array_that_cannot_be_shared_is_copied_unless_that_is_forbidden(spoil):
    array = spoil(np.array([1, 2, 3], "float32"))
    storage = sc.asstorage(array)
    assert (storage.tolist(), storage.is_unique) == ([1, 2, 3], True)
    with pytest.raises(sc.CopyRequiredError):
        sc.astensor(array, copy=False)


def test_a_tensor_shares_strides_that_a_storage_must_pack():
    array = np.arange(6).reshape(2, 3).T
    assert np.shares_memory(sc.astensor(array, copy=False).numpy(), array)
    with pytest.raises(sc.CopyRequiredError, match="C order"):
        sc.asstorage(array, copy=False)


def test_two_imports_of_one_array_are_separate_whatever_was_done_with_the_first():
    array = np.zeros(4)
    frozen = array.view()
    frozen.flags.writeable = False
    first = sc.asstorage(frozen)
    np.from_dlpack(first)
    second = sc.asstorage(array)
    with first.reading():
        second.fill(1)
    assert (first.tolist(), first.ref_count, second.ref_count) == ([1] * 4, 1, 1)


@pytest.mark.parametrize(
    ("data", "dtype", "shape"),
    [
        ([[1, 2]], "int64", (1, 2)),
        ((1, 2.5), "float64", (2,)),
        ([], "float64", (0,)),
        (range(3), "int64", (3,)),
        (True, "bool", ()),
        (np.float16(2), "float16", ()),
        ([sc.asstorage(np.zeros(2, "int8"))] * 3, "int8", (3, 2)),
    ],
)
def test_python_values_take_numpys_dtype_and_are_always_copied(data, dtype, shape):
    tensor = sc.astensor(data)
    assert (tensor.dtype, tensor.shape) == (dtype, shape)
    with pytest.raises(sc.CopyRequiredError):
        sc.astensor(data, copy=False)


def test_an_integer_beyond_64_bits_can_become_a_float():
    assert sc.asstorage([2**70], "float32").tolist() == [2.0**70]


@pytest.mark.parametrize(
    ("data", "dtype", "error"),
    [
        (None, None, sc.UnsupportedDTypeError),
        ("text", None, sc.UnsupportedDTypeError),
        ({1, 2}, None, sc.UnsupportedDTypeError),
        (["1"], "int8", sc.UnsupportedDTypeError),
        ([1, None], "float32", sc.UnsupportedDTypeError),
        ([1j], "float32", sc.UnsupportedDTypeError),
        (np.zeros(2, object), None, sc.UnsupportedDTypeError),
        (np.zeros(2, "datetime64[s]"), None, sc.UnsupportedDTypeError),
        (np.zeros(2, "f4,f4"), None, sc.UnsupportedDTypeError),
        ([[1], [1, 2]], None, sc.InvalidArgumentError),
        ([300], "int8", sc.InvalidArgumentError),
        ([float("nan")], "int32", sc.InvalidArgumentError),
        (np.ma.array([1, 2], mask=[0, 1]), None, sc.InvalidArgumentError),
        (range(2**58), None, sc.OutOfMemoryError),
        (np.broadcast_to(np.ones(1, ">f4"), 2**58), None, sc.OutOfMemoryError),
    ],
)
def test_what_is_not_data_is_refused(data, dtype, error):
    with pytest.raises(error):
        sc.astensor(data, dtype)
