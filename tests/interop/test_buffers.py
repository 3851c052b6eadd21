"""The buffer protocol, which is imported and never exported."""

import array
import ctypes
import mmap

import numpy as np
import pytest

import storage_core as sc


@pytest.mark.parametrize(
    ("make", "dtype"),
    [
        (lambda: bytearray(4), "uint8"),
        (lambda: mmap.mmap(-1, 4), "uint8"),
        (lambda: ctypes.create_string_buffer(4), "uint8"),
        (lambda: array.array("d", [0] * 4), "float64"),
        (lambda: (ctypes.c_int16 * 2 * 2)(), "int16"),
    ],
)
def test_a_buffer_is_shared_with_the_dtype_of_its_format(make, dtype):
    buffer = make()
    storage = sc.asstorage(buffer, copy=False)
    storage.fill(7)
    assert storage.dtype == dtype
    assert bytes(buffer) == np.full(4, 7, dtype).tobytes()


def test_bytes_are_shared_read_only():
    storage = sc.asstorage(b"abc", copy=False)
    assert (storage.dtype, storage.readonly, storage.tobytes()) == (np.uint8, True, b"abc")


def test_a_memoryview_keeps_its_strides_and_may_be_released():
    with memoryview(b"abcde")[::-2] as view:
        tensor = sc.astensor(view, copy=False)
    assert (tensor.strides, tensor.tobytes()) == ((-2,), b"eca")
    with pytest.raises(sc.InvalidArgumentError, match="released"):
        sc.astensor(view)


def test_an_imported_buffer_cannot_be_resized_until_it_is_dropped():
    buffer = bytearray(4)
    window = sc.asstorage(buffer)[1:]
    with pytest.raises(BufferError):
        buffer.clear()
    del window
    buffer.clear()


def test_no_buffer_is_exported_for_torch_to_read_as_float32():
    for exported in sc.zeros(3, "int64"), sc.zeros((3,), "int64"):
        assert not hasattr(exported, "__buffer__")
        assert memoryview(exported.numpy()).tolist() == [0, 0, 0]
