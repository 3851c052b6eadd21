"""The buffer protocol: import on every Python, and export from 3.12 on."""

import array
import ctypes
import hashlib
import io
import mmap
import sys

import numpy as np
import pytest

import storage_core as sc
from storage_core._base.dtypes import NAMES

exports_buffers = pytest.mark.skipif(
    sys.version_info < (3, 12), reason="Python classes export buffers from 3.12 on"
)
EXTENDED = ("bfloat16", *(name for name in NAMES if name.startswith("float8")))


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


@exports_buffers
@pytest.mark.parametrize("dtype", [name for name in NAMES if name not in EXTENDED])
def test_an_export_has_the_format_and_strides_and_holds_the_memory(dtype, allocated):
    tensor = sc.Tensor(sc.full(6, 1, dtype), (2, 3)).T[::-1]
    view, interface = memoryview(tensor), tensor.numpy().__array_interface__
    del tensor
    assert np.asarray(view).__array_interface__ == interface
    assert allocated() > 0
    view.release()
    assert allocated() == 0


@exports_buffers
def test_a_file_reads_into_a_storage_and_writes_from_it():
    storage, file = sc.zeros(3, "int16"), io.BytesIO()
    assert io.BytesIO(b"abcd").readinto(storage[1:]) == 4
    file.write(storage)
    assert file.getvalue() == bytes(storage) == b"\0\0abcd"


@exports_buffers
def test_a_consumer_cannot_write_read_only_memory_or_mistake_a_strided_view_for_packed():
    with pytest.raises(TypeError, match="read-write"):
        io.BytesIO(b"xy").readinto(sc.asstorage(b"ab"))
    with pytest.raises(BufferError, match="contiguous"):
        hashlib.sha256(sc.astensor([1, 2, 3])[::2])


@exports_buffers
@pytest.mark.parametrize("dtype", EXTENDED)
def test_a_dtype_with_no_format_is_exported_only_as_plain_bytes(dtype):
    storage = sc.full(3, 1.5, dtype)
    with pytest.raises(BufferError, match="uint8"):
        memoryview(storage)
    assert np.asarray(storage).dtype == dtype
    assert memoryview(storage.view("uint8")) == storage.tobytes()
    assert hashlib.sha256(storage).digest() == hashlib.sha256(storage.tobytes()).digest()


@exports_buffers
def test_memory_that_the_host_cannot_reach_has_no_buffer():
    with pytest.raises(sc.MetaStorageError):
        memoryview(sc.empty(2, device="meta"))
