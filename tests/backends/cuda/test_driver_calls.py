"""How often the slow calls of the driver are made. The simulator counts them, and times nothing."""

import contextlib

import numpy as np
import pytest

import storage_core as sc
from storage_core.backend import Convert
from tests.backends.gpu.rig import Rig
from tests.support.cuda_simulator.errors import OUT_OF_MEMORY
from tests.support.parts import need_module

CudaBackend = need_module("storage_core_cuda").CudaBackend


@pytest.fixture
def counting(simulator):
    @contextlib.contextmanager
    def counting():
        calls = simulator.calls.copy()
        yield calls
        made = simulator.calls - calls
        calls.clear()
        calls.update(made)

    return counting


def test_a_second_process_compiles_nothing(counting, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for compilations in (1, 0):
        rig = Rig(CudaBackend())  # It shares nothing with the other but the disk.
        with counting() as calls:
            rig.check_convert(np.ones(3, "float32"), "float16")
        rig.close()
        assert calls["compile"] == compilations


def test_small_blocks_come_from_the_drivers_pool_without_waiting_for_work(simulator, counting):
    with counting() as calls, simulator.hold():
        kept = [sc.empty(size, "uint8", "cuda") for size in (1, 2**20, 2**22, 2**23)]
    assert (calls["mallocAsync"], calls["malloc"]) == (len(kept) - 1, 1)


def test_a_small_block_still_fits_when_that_pool_cannot_grow(simulator):
    backend = CudaBackend()
    with simulator.failing(only="mallocAsync", status=OUT_OF_MEMORY) as failure:
        backend.allocate(0, 64).free()
    assert failure.happened


def test_a_batch_is_one_launch_that_neither_waits_nor_keeps_memory(simulator, counting):
    rig = Rig(CudaBackend())
    target, source, offsets = rig.empty(2048 * 64), rig.empty(2048 * 64), np.arange(2048) * 64
    live = simulator.live_allocations()
    with counting() as calls, simulator.hold(rig.stream.native):
        rig.backend.capability(0, Convert).copy_batch(
            target, offsets, source, offsets, 64, rig.stream
        )
    rig.stream.synchronize()
    assert (calls["launchKernel"], simulator.live_allocations()) == (1, live)
    rig.close()
