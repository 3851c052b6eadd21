"""Every kernel set converts every pair of dtypes to the bits of NumPy and ml_dtypes."""

from itertools import permutations

import numpy as np
import pytest

from storage_core.backend import Convert
from tests.backends.cpu.blocks import MIB, UNTOUCHED, as_array, fenced_target, holding, noise
from tests.backends.cpu.hard_values import DTYPES, INTEGERS, bits_of, hard_values
from tests.support.parts import need_module

# Chains of one, two and three steps that narrow and widen, and a pair that is only a copy.
SAMPLE_PAIRS = [
    *permutations(["float32", "float16", "bfloat16"], 2),
    ("float64", "float8_e4m3fn"),
    ("float8_e5m2", "int64"),
    ("int64", "uint8"),
    ("uint8", "float64"),
    ("int32", "uint32"),
]


def specified(values, dtype):
    """Leave out the floats that an integer dtype cannot hold, whose result is free."""
    if dtype not in INTEGERS or "float" not in values.dtype.name:
        return values
    with np.errstate(all="ignore"):
        whole, bounds = np.trunc(values.astype(np.float64)), np.iinfo(dtype)
        return values[(whole >= bounds.min) & (whole < float(bounds.max + 1))]


@pytest.fixture
def converted(backend, convert):
    """Give a function that converts an array with the plugin."""

    def converted(values, dtype, skew=0, source_skew=0):
        source, nbytes = holding(backend, values, source_skew), np.dtype(dtype).itemsize
        with fenced_target(backend, values.size * nbytes, skew) as (target, offset, raw):
            names = dtype, source, source_skew, values.dtype.name
            assert convert(target, offset, *names, values.size, None) is None
        return raw.view(dtype)

    return converted


@pytest.fixture
def check(converted, kernels):
    """Give a function that converts, and compares with `astype`. Only a NaN's payload is free."""

    def check(values, dtype, skew=0, source_skew=0):
        got = converted(values, dtype, skew, source_skew)
        with np.errstate(all="ignore"):
            expected = values.astype(dtype)
            differ = bits_of(got) != bits_of(expected)
            wrong = ~(np.isnan(got[differ]) & np.isnan(expected[differ]))
        assert not wrong.any(), (dtype, values[differ][wrong], got[differ][wrong])

    return check


def test_the_plugin_names_every_dtype_that_is_not_complex(backend):
    assert backend.capability(0, Convert).dtypes == frozenset(DTYPES)


@pytest.mark.parametrize("source_dtype", DTYPES)
def test_hard_values_convert_to_every_dtype(check, source_dtype):
    for dtype in DTYPES:
        check(specified(hard_values(source_dtype), dtype), dtype)


@pytest.mark.parametrize("source_dtype", DTYPES)
def test_all_sets_agree_even_on_nan_payloads_and_out_of_range(native, converted, source_dtype):
    for dtype in DTYPES:
        results = set()
        for name in reversed(native.kernel_sets()):
            native.use_kernels(name)
            results.add(converted(hard_values(source_dtype), dtype).tobytes())
        assert len(results) == 1, dtype


def test_any_byte_but_zero_is_true(converted, kernels):
    values = np.array([0, 1, 2, 128, 255], np.uint8).view(bool)
    for dtype in ["uint8", "int64", "float16"]:
        assert converted(values, dtype).tolist() == [0, 1, 1, 1, 1]


def sample(source_dtype, dtype, count):
    values = specified(hard_values(source_dtype), dtype)
    return np.resize(np.random.default_rng(0).choice(values, min(count, 100_003)), count)


@pytest.mark.parametrize(("source_dtype", "dtype"), SAMPLE_PAIRS)
def test_any_count_converts_at_any_address(check, source_dtype, dtype):
    for count in [1, 15, 17, 31, 33, 100, 4099, 200_003]:
        values = sample(source_dtype, dtype, count)
        for skew, source_skew in [(0, 0), (4, 8), (60, 0), (1, 3), (63, 1)]:
            check(values, dtype, skew, source_skew)


@pytest.mark.parametrize(("source_dtype", "dtype"), SAMPLE_PAIRS)
@pytest.mark.parametrize("skew", [8, 1])
def test_jobs_large_enough_to_stream_convert(converted, kernels, source_dtype, dtype, skew):
    values = sample(source_dtype, dtype, 100_003)
    count = 37 * MIB // (values.itemsize + np.dtype(dtype).itemsize) + 11
    expected = np.resize(bits_of(converted(values, dtype)), count)
    assert np.array_equal(bits_of(converted(np.resize(values, count), dtype, skew)), expected)


def test_subnormals_survive_a_thread_that_flushes_them(converted, kernels):
    torch = need_module("torch")
    tiny = np.array([1e-40])
    expected = tiny.astype(np.float32).tobytes()
    assert torch.set_flush_denormal(True)
    try:
        assert converted(tiny, "float32").tobytes() == expected
        with np.errstate(under="ignore"):
            assert tiny.astype(np.float32).tobytes() == bytes(4), "the thread has its mode back"
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.parametrize(
    ("dtype", "source_dtype"), [("complex64", "float32"), ("complex64", "complex128")]
)
def test_complex_pairs_are_declined_untouched(backend, convert, dtype, source_dtype):
    source = holding(backend, noise(64))
    with fenced_target(backend, 16) as (target, offset, _):
        assert convert(target, offset, dtype, source, 0, source_dtype, 2, None) is NotImplemented
    assert (as_array(target) == UNTOUCHED).all()
