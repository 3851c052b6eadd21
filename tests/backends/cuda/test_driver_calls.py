"""How often the slow calls of the driver are made. The simulator counts them, and times nothing."""

import contextlib
import weakref

import numpy as np
import pytest

import storage_core as sc
from storage_core.backend import BatchCopy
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


def test_no_block_that_a_peer_may_reach_comes_from_that_pool(simulator, counting):
    assert simulator.runtime.deviceCanAccessPeer(0, 1)
    with counting() as calls:
        CudaBackend().allocate(1, 64).free()
    assert (calls["mallocAsync"], calls["malloc"]) == (0, 1)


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
        rig.backend.capability(0, BatchCopy).copy_batch(
            target, offsets, source, offsets, 64, rig.stream
        )
    rig.stream.synchronize()
    assert (calls["launchKernel"], simulator.live_allocations()) == (1, live)
    rig.close()


def test_a_batch_keeps_its_table_until_that_has_been_copied(simulator, monkeypatch):
    rig, tables = Rig(CudaBackend()), []
    target, source, offsets = rig.empty(256), rig.empty(256), np.arange(4) * 64
    batch = rig.backend.capability(0, BatchCopy)

    def lend_a_copy(view):  # The simulator would keep the table itself alive.
        tables.append(weakref.ref(view.obj))
        return simulator.memory.lend(memoryview(bytearray(view)))

    monkeypatch.setattr("storage_core_gpu.runtime.cupy_api.host_address", lend_a_copy)
    with simulator.hold(rig.stream.native):
        for _ in range(2):
            batch.copy_batch(target, offsets, source, offsets, 64, rig.stream)
        assert [table() is not None for table in tables] == [True, True]
    rig.stream.synchronize()
    batch.copy_batch(target, offsets, source, offsets, 64, rig.stream)
    assert [table() is not None for table in tables] == [False, False, True]
    rig.stream.synchronize()
    rig.close()


def test_many_small_background_uploads_do_not_block(simulator):
    with simulator.hold():
        targets = [
            sc.asstorage(np.full(8, number)).to("cuda", non_blocking=True) for number in range(100)
        ]
    assert [target.tolist() for target in targets] == [[number] * 8 for number in range(100)]


@pytest.fixture
def fresh(simulator, install_backend):
    """Give a GPU that has only its default stream, and nothing cached."""
    device = install_backend(CudaBackend)
    yield device
    sc.empty_cache(device)


@pytest.mark.parametrize("dtype", [None, "float32", "bfloat16"])
@pytest.mark.parametrize("has_side_stream", [False, True])
def test_a_load_needs_no_malloc_and_no_event_for_each_tensor(
    fresh, counting, tmp_path, dtype, has_side_stream
):
    if has_side_stream:
        sc.stream(fresh)
    arrays = {str(number): np.full(576, number, "float16") for number in range(200)}
    sc.save(tmp_path / "model.safetensors", arrays)
    with counting() as calls:
        tensors = sc.load(tmp_path / "model.safetensors", fresh, dtype)
    assert calls["malloc"] == 0
    assert calls["eventRecord"] <= 2
    assert sc.memory_stats(fresh).uploaded_bytes == 200 * 576 * 2
    assert all(set(tensor.to_numpy()) == {int(name)} for name, tensor in tensors.items())


@pytest.mark.parametrize(("host", "device"), [("float16", "float32"), ("float32", "float16")])
@pytest.mark.parametrize("pinned", [False, True])
def test_the_narrower_dtype_crosses_the_link_both_ways(simulator, fresh, host, device, pinned):
    values = (np.arange(2**20 + 3) % 2039).astype(host)
    source = sc.asstorage(values).pin(fresh) if pinned else sc.asstorage(values.copy())
    simulator.delay()
    resident = source.to(fresh, device)
    source.fill(0)
    assert np.array_equal(resident.to("cpu", host).numpy(), values)
    stats = sc.memory_stats(fresh)
    assert stats.uploaded_bytes == stats.downloaded_bytes == 2 * len(values)
    assert stats.peak_bytes <= resident.nbytes * 1.07 + 2**21


@pytest.mark.parametrize("is_limited", [True, False], ids=["at the limit", "device full"])
def test_the_host_converts_when_no_scratch_fits(simulator, fresh, is_limited):
    values = np.arange(1024, dtype="float16")
    sc.set_limit(fresh, 4096 if is_limited else None)
    with simulator.room(0, 2**20 if is_limited else 4096):
        resident = sc.asstorage(values).to(fresh, "float32")
        assert np.array_equal(resident.to("cpu", "float16").numpy(), values)
    assert sc.memory_stats(fresh).uploaded_bytes == 4096
