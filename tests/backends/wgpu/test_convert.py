"""The conversion shader gives the bits of `astype`, and changes nothing else."""

import functools

import ml_dtypes  # noqa: F401  (teaches NumPy the names of its dtypes)
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import storage_core as sc
from tests.backends.wgpu.blocks import download, kernels, noise, plugin, upload

pytestmark = pytest.mark.usefixtures("device")

FLOAT8 = [f"float8_{name}" for name in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu")]
INTEGERS = ["int8", "int16", "int32", "uint8", "uint16", "uint32"]
DTYPES = ["bool", *INTEGERS, *FLOAT8, "float16", "bfloat16", "float32"]


@functools.cache
def values_of(dtype):
    """Return every value of a narrow dtype, or a tie at every bit of a wide one, and noise."""
    itemsize = np.dtype(dtype).itemsize
    if dtype == "bool":
        return np.array([False, True])
    if itemsize <= 2:
        return np.arange(256**itemsize, dtype=f"u{itemsize}").view(dtype)
    powers = 2 ** np.arange(32)
    if dtype == "float32":
        leading, powers = np.arange(512) << 23, powers[:23]
    else:
        leading = np.concatenate([powers, -powers])
    # Ties that round down to even, up to even, and up with a carry through the whole mantissa.
    ties = np.concatenate([[0], powers, 3 * powers, -powers])
    edges = leading[:, None, None] + ties[:, None] + [-1, 0, 1]
    if dtype != "float32":
        edges = np.concatenate([edges, -edges])
    return np.concatenate([edges.ravel().astype("uint32"), noise(2**17).view("uint32")]).view(dtype)


def astype(values, dtype):
    """Return NumPy's result, and where it is specified."""
    with np.errstate(all="ignore"):
        specified = np.full(len(values), True)
        if dtype in INTEGERS and "float" in values.dtype.name:
            whole, limits = np.trunc(values.astype("float64")), np.iinfo(dtype)
            specified = (limits.min <= whole) & (whole <= limits.max)
        return values.astype(dtype), specified


def assert_converted(got, values):
    expected, specified = astype(values, got.dtype.name)
    bits = f"u{got.itemsize}"
    with np.errstate(all="ignore"):
        is_right = (got.view(bits) == expected.view(bits)) | (np.isnan(got) & np.isnan(expected))
    wrong = np.flatnonzero(specified & ~is_right)[:3]
    assert not wrong.size, f"{values[wrong]!r} became {got[wrong]!r}, not {expected[wrong]!r}"


def test_the_dtypes_are_those_of_up_to_32_bits():
    assert kernels().dtypes == frozenset(DTYPES)


@pytest.mark.parametrize("source_dtype", DTYPES)
def test_every_pair_matches_astype(source_dtype):
    values = values_of(source_dtype)
    source, target = upload(values), upload(noise(4 * len(values)))
    for dtype in DTYPES:
        if dtype != source_dtype:
            outcome = kernels().convert(
                target, 0, dtype, source, 0, source_dtype, len(values), None
            )
            assert outcome is None
            got = download(target, len(values) * np.dtype(dtype).itemsize).view(dtype)
            assert_converted(got, values)


def test_any_byte_but_zero_is_true():
    source, target = upload(np.uint8([0, 1, 2, 255])), upload(noise(4))
    kernels().convert(target, 0, "int8", source, 0, "bool", 4, None)
    assert download(target, 4).tolist() == [0, 1, 1, 1]


@given(
    pair=st.permutations(["int8", "uint8", "int16", "uint16", "int32", "uint32"]),
    first=st.integers(0, 300),
    source_first=st.integers(0, 300),
    count=st.integers(1, 5) | st.integers(1, 300),
    is_one_buffer=st.booleans(),
)
def test_only_the_target_changes_at_any_offset_and_across_chunks(
    monkeypatch, pair, first, source_first, count, is_one_buffer
):
    monkeypatch.setattr(plugin.ranges, "CHUNK", 400)
    (dtype, source_dtype, *_), model = pair, noise(4800)
    target = upload(model)
    source = target if is_one_buffer else upload(model)
    after = model[:2400].view(dtype)[first : first + count]
    before = model[2400:].view(source_dtype)[source_first : source_first + count]
    offset, source_offset = first * after.itemsize, 2400 + source_first * before.itemsize
    kernels().convert(target, offset, dtype, source, source_offset, source_dtype, count, None)
    after[...] = before.astype(dtype)
    np.testing.assert_array_equal(download(target, model.nbytes), model)


def test_narrow_dtypes_never_visit_the_host(device, monkeypatch):
    storage = sc.asstorage(np.arange(7, dtype="float32"), device=device)
    with monkeypatch.context() as patch:
        patch.setattr(type(sc.runtime(device).queue), "read_buffer", None)
        result = storage[1:].to(dtype="bfloat16").to(dtype="int8")
    assert result.tolist() == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("wide", ["int64", "uint64", "float64"])
def test_wider_dtypes_are_left_to_the_host(device, wide):
    storage = sc.asstorage(np.arange(3, dtype="float16"), device=device)
    assert storage.to(dtype=wide).to(dtype="uint8").tolist() == [0, 1, 2]
