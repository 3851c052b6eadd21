"""The kernels give NumPy's bits, on the device, at any alignment and beyond 32-bit indices."""

import contextlib
import itertools

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import storage_core as sc
from tests.backends.cuda import foreign
from tests.support.cuda_simulator import ON_GPU

pytestmark = pytest.mark.usefixtures("cuda")

RANDOM = np.random.default_rng(0).integers(0, 256, 4096, np.uint8)


@contextlib.contextmanager
def no_transfer():
    """Fail if the core falls back to the host, which would give the right values too."""

    def moved():
        stats = sc.memory_stats("cuda")
        return stats.uploaded_bytes, stats.downloaded_bytes

    before = moved()
    yield
    assert moved() == before


def adopted_at(whole, skew, count, dtype):
    """View `whole` as foreign memory that starts `skew` bytes in, so off any wider alignment."""
    return sc.from_native(foreign.address_of(whole) + skew, count, dtype, "cuda", owner=whole)


def bit_patterns(dtype):
    """Every 16-bit value; or float32 values at, beside and between all the places that round."""
    every = np.arange(2**16, dtype=np.uint32)
    if dtype != "float32":
        return every.astype(np.uint16).view(dtype)
    ties = [tie << 12 for tie in range(16)]
    lows = np.array([(tie + step) % 2**16 for tie in ties for step in (-1, 0, 1)], np.uint32)
    return (every[:, None] << 16 | lows).ravel().view(dtype)


@pytest.mark.parametrize(
    ("old", "new"), list(itertools.permutations(["float32", "float16", "bfloat16"], 2))
)
def test_conversion_gives_the_bits_of_astype(old, new):
    values = bit_patterns(old)
    source = sc.asstorage(values, device="cuda")
    with no_transfer():
        converted = source[1:].to(dtype=new)
    with np.errstate(all="ignore"):
        got, expected = converted.to_numpy(), values[1:].astype(new)
        is_nan = np.isnan(expected)
        assert np.array_equal(np.isnan(got), is_nan)
    assert got[~is_nan].tobytes() == expected[~is_nan].tobytes()


def test_only_complex_conversions_are_left_to_the_core():
    source = sc.asstorage([1.5, -2.0], "float32", "cuda")
    with no_transfer():
        integers = source.to(dtype="int8")
    assert integers.tolist() == [1, -2]
    assert source.to(dtype="complex64").tolist() == [1.5, -2]


@pytest.mark.parametrize("dtype", ["int16", "int32", "int64", "complex64", "complex128"])
def test_fill_writes_its_window_and_nothing_else_at_every_alignment(dtype):
    dtype = np.dtype(dtype)
    value = 1.25 - 3.1j if dtype.kind == "c" else int(RANDOM[: dtype.itemsize].view(dtype)[0])
    for skew, count in itertools.product(range(0, 17, dtype.itemsize), [1, 2, 7, 8, 9, 200]):
        whole, expected = sc.asstorage(RANDOM, device="cuda"), RANDOM.copy()
        with no_transfer():
            adopted_at(whole, skew, count, dtype).fill(value)
        expected[skew : skew + count * dtype.itemsize].view(dtype)[:] = value
        assert whole.tobytes() == expected.tobytes(), (skew, count)


def test_zeros_needs_no_kernel(simulator):
    launches = simulator.calls["launchKernel"]
    assert sc.zeros(3, "complex128", "cuda").tolist() == [0, 0, 0]
    assert simulator.calls["launchKernel"] == launches


@given(
    dtype=st.sampled_from(["uint8", "int16", "int32", "int64", "complex64", "complex128"]),
    axes=st.lists(
        st.tuples(st.integers(1, 4), st.sampled_from([-9, -4, -1, 0, 1, 1, 2, 4, 8])),
        min_size=1,
        max_size=4,
    ),
    skew=st.integers(0, 3),
)
def test_gather_matches_numpy_for_any_strides_and_alignment(dtype, axes, skew):
    dtype, (shape, strides) = np.dtype(dtype), zip(*axes, strict=True)
    skew, first = skew * dtype.itemsize, 120
    storage = adopted_at(sc.asstorage(RANDOM, device="cuda"), skew, 2 * first, dtype)
    with no_transfer():
        packed = sc.Tensor(storage, shape, strides, first).contiguous()
    byte_strides = [stride * dtype.itemsize for stride in strides]
    expected = np.ndarray(shape, dtype, RANDOM, skew + first * dtype.itemsize, byte_strides)
    assert packed.tobytes() == expected.tobytes()


@pytest.mark.parametrize("step", [1, -1])
def test_gather_reaches_beyond_4_gib(step):
    huge = sc.empty(2**32 + 16, "uint8", "cuda")
    huge[:2].copy_from(b"\x01\x02")
    huge[2**32 + 4 : 2**32 + 6].copy_from(b"\x03\x04")
    ends = sc.Tensor(huge, (2, 2), (2**32 + 4, 1))[::step].contiguous()
    assert ends.to_numpy().tolist() == [[1, 2], [3, 4]][::step]


@pytest.mark.skipif(not ON_GPU, reason="too slow on the simulator")
def test_kernels_count_beyond_32_bits():
    if foreign.runtime().getDeviceProperties(0)["totalGlobalMem"] < 30 * 2**30:
        pytest.skip("needs a GPU of 32 GB")
    wide = sc.full(2**32 + 3, 1.5, "float16", "cuda").to(dtype="bfloat16")
    wide[-1:].fill(2.5)
    assert wide[-2:].tolist() == [1.5, 2.5]
    backwards = sc.Tensor(wide, (len(wide),))[::-1].contiguous().storage
    assert (backwards[:2].tolist(), backwards[-1:].tolist()) == ([2.5, 1.5], [1.5])


@pytest.mark.usefixtures("two_devices")
@pytest.mark.parametrize(("device", "current"), [("cuda:0", 1), ("cuda:1", 0)])
def test_kernels_run_on_a_device_that_is_not_current(device, current):
    with foreign.current_device(current):
        halves = sc.full(4, 1.5, "float32", device).to(dtype="float16")
        assert sc.Tensor(halves, (2,), (2,)).contiguous().storage.tolist() == [1.5, 1.5]
        assert foreign.runtime().getDevice() == current
