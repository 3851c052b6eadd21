"""These tests run on the simulator, or on a GPU under STORAGE_CORE_TEST_GPU=1."""

import gc

import pytest

import storage_core as sc
from tests.support.cuda_simulator import Violation, need_simulator
from tests.support.parts import need_device, need_module


@pytest.fixture(autouse=True)
def _breaks_no_rule_of_cuda():
    need_module("storage_core_cuda")
    Violation.seen.clear()
    yield
    assert not Violation.seen


@pytest.fixture
def cuda():
    """`cupy.cuda`, or the simulator in its place, with nothing pending and nothing cached."""
    from storage_core_gpu.runtime import cupy_api

    need_device("cuda:0")
    gc.collect(1)
    sc.synchronize()
    sc.empty_cache()
    return cupy_api.load()


@pytest.fixture
def simulator(cuda):
    return need_simulator()


@pytest.fixture
def two_devices(cuda):
    if cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
