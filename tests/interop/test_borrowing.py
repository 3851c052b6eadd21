"""A caller's data is checked before use, and is the caller's again afterwards."""

import mmap
from fractions import Fraction

import numpy as np
import pytest

import storage_core as sc


def upload_beyond_the_limit(data):
    sc.set_limit("meta", 0)
    try:
        sc.asstorage(data, device="meta")
    finally:
        sc.set_limit("meta", None)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda data: sc.empty(8, "uint8").copy_from(data),
        lambda data: sc.astensor(data, "int32", copy=False),
        lambda data: sc.from_native(data, 99, "uint8", "cpu"),
        upload_beyond_the_limit,
    ],
)
def test_a_mapping_can_be_closed_while_the_error_is_in_flight(misuse):
    with pytest.raises(sc.StorageError), mmap.mmap(-1, 16) as mapping:
        misuse(mapping)
    assert mapping.closed


def test_an_exported_readonly_import_leaves_the_original_writable():
    mapping = mmap.mmap(-1, 4)
    _export = np.from_dlpack(sc.asstorage(memoryview(mapping).toreadonly()))
    sc.asstorage(mapping).fill(1)
    assert mapping[:] == b"\1" * 4


def test_an_array_of_objects_is_not_adopted():
    with pytest.raises(sc.UnsupportedDTypeError, match="objects"):
        sc.from_native(np.array([None, None]), 2, "int64", "cpu")


def test_a_list_of_numpy_integers_does_not_wrap_around():
    target = sc.zeros(2, "uint8")
    with pytest.raises(sc.InvalidArgumentError, match="300"):
        target.copy_from(list(np.array([300, 1])))
    assert target.tolist() == [0, 0]


def test_a_fraction_beyond_every_float_is_no_fill_value():
    with pytest.raises(sc.InvalidArgumentError, match="too large"):
        sc.full(2, Fraction(10**400))


def test_numpy_is_not_given_the_real_part_alone():
    with pytest.raises(sc.UnsupportedDTypeError, match="imaginary"):
        sc.full(2, 1j, "complex64").__array__("float32")
