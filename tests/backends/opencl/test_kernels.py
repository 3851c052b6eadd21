"""Conversion and gather give NumPy's bits, and the data never leaves the device."""

import itertools
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import ml_dtypes
import numpy as np
import pytest

import storage_core as sc
from storage_core.backend import Convert, Streams
from tests.support.parts import need_kernels, need_module

cl = need_module("pyopencl")

NARROW = [np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)]
FLOATS = [np.dtype(np.float32), *NARROW]


@pytest.fixture
def device(device):
    return need_kernels(device)


@contextmanager
def no_transfer(device):
    before = sc.memory_stats(device)
    yield
    after = sc.memory_stats(device)
    assert after.downloaded_bytes == before.downloaded_bytes
    assert after.uploaded_bytes == before.uploaded_bytes


def assert_converts_like_numpy(values, dtype, device):
    source = sc.asstorage(values, device=device)
    with no_transfer(device):
        converted = source.to(dtype=dtype)
    with np.errstate(all="ignore"):
        got, expected, is_nan = converted.to_numpy(), values.astype(dtype), np.isnan(values)
        assert np.isnan(got[is_nan]).all()
    bits = f"u{dtype.itemsize}"
    np.testing.assert_array_equal(got.view(bits)[~is_nan], expected.view(bits)[~is_nan])


@pytest.mark.parametrize(
    ("source", "target"), [(s, t) for s in NARROW for t in FLOATS if s != t], ids=str
)
def test_every_16_bit_pattern_converts_exactly(device, source, target):
    assert_converts_like_numpy(np.arange(1 << 16, dtype=np.uint16).view(source), target, device)


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_every_tie_and_its_neighbours_round_exactly(device, dtype):
    # Neither type keeps the lowest 13 bits, so this holds each value and each tie of both, from
    # the subnormals to overflow, the infinities, and NaNs whose only payload bit is the lowest.
    grid = np.arange(1 << 20, dtype=np.uint32) << 12
    bits = np.concatenate([grid - 1, grid, grid + 1])
    assert_converts_like_numpy(bits.view(np.float32), dtype, device)


@pytest.mark.parametrize("count", [1, 255, 257])
@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(FLOATS, 2)), ids=str)
def test_a_window_converts(device, source, target, count):
    values = np.arange(300).astype(source)
    converted = sc.asstorage(values, device=device)[3 : 3 + count].to(dtype=target)
    assert converted.tobytes() == values[3 : 3 + count].astype(target).tobytes()


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "int64", "complex128"])
@pytest.mark.parametrize(
    "view",
    [
        pytest.param(lambda x: x.T, id="transposed"),
        pytest.param(lambda x: x[::-1, 1:, ::-2], id="reversed"),
        pytest.param(lambda x: x[2, :, 3], id="column"),
    ],
)
def test_a_strided_tensor_is_gathered_on_the_device(device, dtype, view):
    array = np.frombuffer(np.random.default_rng(0).bytes(16 * 385), dtype, 385).reshape(5, 7, 11)
    tensor = view(sc.astensor(array, device=device))
    with no_transfer(device):
        packed = tensor.contiguous()
    assert packed.storage.tobytes() == view(array).tobytes()


def test_a_tensor_of_many_axes_is_gathered_on_the_device(device):
    array = np.arange(1 << 18, dtype=np.int32).reshape([2] * 18)
    tensor = sc.astensor(array, device=device).T
    with no_transfer(device):
        packed = tensor.contiguous()
    assert packed.storage.tobytes() == array.T.tobytes()


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "int64", "complex128"])
def test_fill_and_clone_stay_on_the_device(device, dtype):
    with no_transfer(device):
        storage = sc.zeros(8, dtype, device)
        storage[3:6].fill(7)
        clone = storage[2:7].clone()
    assert clone.tolist() == [0, 7, 7, 7, 0]


def test_threads_may_launch_one_kernel_at_the_same_time(backend):
    convert = backend.capability(0, Convert).convert

    def work(value):
        stream = backend.capability(0, Streams).create()
        source, target = backend.allocate(0, 4), backend.allocate(0, 2 * 400)
        result = np.empty(400, np.float16)
        source.write(0, memoryview(np.float32(value).tobytes()), stream)
        target.write(0, memoryview(bytes(800)), stream)
        for offset in range(0, 800, 2):
            convert(target, offset, "float16", source, 0, "float32", 1, stream)
        target.read(0, result.view(np.uint8).data, stream)
        stream.synchronize()
        return set(result.tolist())

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as threads:
            assert list(threads.map(work, [1, 2, 3, 4])) == [{1}, {2}, {3}, {4}]
    finally:
        sys.setswitchinterval(interval)


def test_nothing_is_compiled_until_a_kernel_is_needed(backend, monkeypatch):
    monkeypatch.delattr(cl, "Program")
    convert = backend.capability(0, Convert).convert
    source, target = backend.allocate(0, 8), backend.allocate(0, 8)
    stream = backend.capability(0, Streams).create()
    assert convert(target, 0, "complex64", source, 0, "float32", 1, stream) is NotImplemented
