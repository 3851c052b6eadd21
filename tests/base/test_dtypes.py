"""Which dtypes exist, how they are named, and which values they take."""

import ml_dtypes
import numpy as np
import pytest

import storage_core as sc

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "float32", "float64", "bfloat16", "float8_e4m3fn", "float8_e5m2"]
ALL = ["bool", *INTEGERS, *FLOATS, "complex64", "complex128"]


@pytest.mark.parametrize("name", ALL)
def test_a_dtype_is_named_by_string_object_or_scalar_type(name):
    dtype = np.dtype(name)
    storage = sc.empty(3, name)
    assert isinstance(storage.dtype, np.dtype)
    assert (storage.dtype, storage.nbytes) == (dtype, 3 * dtype.itemsize)
    assert storage.to(dtype=dtype) is storage.to(dtype=dtype.type) is storage


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        (float, "float64"),
        (int, "int64"),
        (bool, "bool"),
        (complex, "complex128"),
        ("f4", "float32"),
        ("=u2", "uint16"),
        ("half", "float16"),
        (np.longlong, "int64"),
        (np.dtype("float32", metadata={"unit": "m"}), "float32"),
    ],
)
def test_another_name_for_a_dtype_changes_nothing(spelling, name):
    storage = sc.zeros(2, name)
    assert storage.to(dtype=spelling) is storage
    array = np.zeros(2, spelling)
    assert np.shares_memory(array, sc.asstorage(array, name, copy=False).numpy())


@pytest.mark.parametrize(
    "dtype",
    [
        object,
        str,
        "U3",
        "V4",
        "datetime64[s]",
        ">f4",
        "f4,f4",
        "(2,)f4",
        "flaot",
        ml_dtypes.int4,
        4,
    ],
)
def test_any_other_dtype_is_refused_with_the_choices(dtype):
    with pytest.raises(sc.UnsupportedDTypeError, match="bfloat16"):
        sc.empty(1, dtype)


@pytest.mark.parametrize("dtype", [object, "U3", "V4", "datetime64[s]", "f4,f4", ml_dtypes.int4])
@pytest.mark.parametrize("count", [0, 2])
def test_an_array_of_another_dtype_is_refused(dtype, count):
    with pytest.raises(sc.UnsupportedDTypeError):
        sc.asstorage(np.zeros(count, dtype))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_an_integer_dtype_holds_exactly_its_range(dtype):
    limits = np.iinfo(dtype)
    for value in (limits.min, limits.max):
        assert sc.full(2, value, dtype).tolist() == [value, value]
        assert sc.asstorage([value], dtype).tolist() == [value]
    for value in (limits.min - 1, limits.max + 1):
        with pytest.raises(sc.InvalidArgumentError, match=str(value)):
            sc.full(2, value, dtype)
        with pytest.raises(sc.InvalidArgumentError):
            sc.asstorage([value], dtype)


@pytest.mark.parametrize("value", [1.5, float("nan"), float("inf"), np.int64(300), 2**200])
def test_an_integer_fill_is_never_rounded_or_wrapped(value):
    storage = sc.full(2, 7, "uint8")
    with pytest.raises(sc.InvalidArgumentError, match="uint8"):
        storage.fill(value)
    assert storage.tolist() == [7, 7]


@pytest.mark.parametrize("value", [3, 3.0, np.uint8(3), np.array(3.0), ml_dtypes.bfloat16(3)])
@pytest.mark.parametrize("dtype", ["int16", "float8_e5m2", "complex64"])
def test_a_fill_value_is_any_kind_of_number(value, dtype):
    assert sc.full(2, value, dtype).tolist() == [3, 3]


@pytest.mark.parametrize("value", ["1", None, [1], b"1", np.ones(2)])
def test_a_fill_value_is_one_number(value):
    with pytest.raises(sc.InvalidArgumentError):
        sc.full(2, value)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("value", [0.1, -1e30, 1 + 2**-8 + 2**-40, float("inf"), 2**70])
def test_a_floating_fill_rounds_like_astype(value, dtype):
    with np.errstate(all="ignore"):
        expected = np.full(2, float(value)).astype(dtype)
    assert sc.full(2, value, dtype).tobytes() == expected.tobytes()


@pytest.mark.parametrize("dtype", ["bool", "int32", "float32", "bfloat16"])
def test_an_imaginary_part_is_never_dropped(dtype):
    for attempt in (
        lambda: sc.full(1, 1j, dtype),
        lambda: sc.asstorage([1j], dtype),
        lambda: sc.empty(1, dtype).copy_from([1j]),
        lambda: sc.empty(0, "complex64").to(dtype=dtype),
    ):
        with pytest.raises(sc.UnsupportedDTypeError):
            attempt()
