"""Both kernel sets give the bits of NumPy and ml_dtypes."""

from itertools import permutations

import ml_dtypes
import numpy as np
import pytest

from tests.backends.cpu.blocks import MIB, UNTOUCHED, fenced_target, holding, noise

pytestmark = pytest.mark.usefixtures("kernels")

FLOAT32, FLOAT16, BFLOAT16 = map(np.dtype, [np.float32, np.float16, ml_dtypes.bfloat16])
ALL_PATTERNS = np.arange(2**16, dtype=np.uint16)

each_half = pytest.mark.parametrize("half", [FLOAT16, BFLOAT16], ids=str)
each_pair = pytest.mark.parametrize(
    ("source_dtype", "dtype"), list(permutations([FLOAT32, FLOAT16, BFLOAT16], 2)), ids=str
)


@pytest.fixture
def check(backend, convert):
    """Give a function that converts, and compares with `astype`. Only a NaN's payload is free."""

    def check(values, dtype, skew=0, source_skew=0):
        source = holding(backend, values, source_skew)
        with fenced_target(backend, values.size * dtype.itemsize, skew) as (target, offset, raw):
            names = dtype.name, source, source_skew, values.dtype.name
            assert convert(target, offset, *names, values.size, None) is None
        with np.errstate(all="ignore"):
            got, expected = raw.view(dtype), values.astype(dtype)
            bits = f"u{dtype.itemsize}"
            differ = got.view(bits) != expected.view(bits)
            assert np.isnan(expected[differ]).all(), values[differ]
            assert np.isnan(got[differ]).all(), values[differ]

    return check


def from_bits(bits):
    """Return these float32 bit patterns with both signs."""
    bits = np.asarray(bits, np.uint32).ravel()
    return np.concatenate([bits, bits | 0x80000000]).view(np.float32)


def with_neighbours(values):
    bits = values.astype(np.float32).view(np.uint32)
    return from_bits([bits - 1, bits, bits + 1])


@each_half
def test_every_pattern_widens(check, half):
    check(ALL_PATTERNS.view(half), FLOAT32)


def test_every_pattern_converts_to_the_other_half(check):
    check(ALL_PATTERNS.view(FLOAT16), BFLOAT16)
    check(ALL_PATTERNS.view(BFLOAT16), FLOAT16)


@each_half
def test_every_pattern_narrows_back(check, half):
    check(ALL_PATTERNS.view(half).astype(np.float32), half)


@each_half
def test_every_tie_rounds_to_even_and_its_neighbours_to_nearest(check, half):
    infinity = np.array(np.inf, half).view(np.uint16)
    finite = ALL_PATTERNS[:infinity].view(half).astype(np.float64)
    # The last tie is the point from which values overflow.
    steps = np.append(finite, 2 * finite[-1] - finite[-2])
    check(with_neighbours((steps[:-1] + steps[1:]) / 2), half)


@each_half
def test_every_power_of_two_narrows_from_the_subnormals_up(check, half):
    check(with_neighbours(2.0 ** np.arange(-149, 128)), half)


@each_half
@pytest.mark.parametrize(
    "bits",
    [0x7F7FFFFF, 0x7F800000, 0x7F800001, 0x7FC00000, 0x7FFFFFFF],
    ids=["largest", "infinity", "nan_lowest_bit", "nan_quiet", "nan_all_bits"],
)
def test_extremes_narrow_in_vectors_and_in_ragged_ends(check, half, bits):
    check(from_bits([bits] * 75), half, skew=2)


@each_pair
def test_any_count_converts_at_any_address(check, source_dtype, dtype):
    for count in [1, 15, 17, 31, 33, 100, 4099, 200_003]:
        values = noise(count * source_dtype.itemsize).view(source_dtype)
        for skew, source_skew in [(0, 0), (4, 8), (60, 0), (1, 3), (63, 1)]:
            check(values, dtype, skew, source_skew)


@each_pair
@pytest.mark.parametrize("skew", [12, 1])
def test_jobs_large_enough_to_stream_convert(check, source_dtype, dtype, skew):
    values = np.random.default_rng(0).random(100_003, np.float32).astype(source_dtype)
    check(np.resize(values, 37 * MIB // (source_dtype.itemsize + dtype.itemsize) + 11), dtype, skew)


@pytest.mark.parametrize(
    ("dtype", "source_dtype"),
    [("float8_e5m2", "bfloat16"), ("float16", "float64"), ("int16", "float32")],
)
def test_other_pairs_are_declined_untouched(backend, convert, dtype, source_dtype):
    source = holding(backend, noise(64))
    with fenced_target(backend, 16) as (target, offset, result):
        assert convert(target, offset, dtype, source, 0, source_dtype, 8, None) is NotImplemented
    assert (result == UNTOUCHED).all()
