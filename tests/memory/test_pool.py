"""What the pool reuses, keeps and gives back."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

import storage_core as sc
from storage_core import backend
from tests.support.spy import EVERYTHING, Spy

MIB = 2**20


@given(st.integers(8 * 1024 + 1, 2**16) | st.integers(2**16, 2**40))
def test_a_size_class_wastes_at_most_a_sixteenth(nbytes):
    before = sc.memory_stats("meta").allocated_bytes
    storage = sc.empty(nbytes, "uint8", "meta")
    taken = sc.memory_stats("meta").allocated_bytes - before
    assert storage.nbytes <= taken <= nbytes * 1.0625
    del storage
    sc.reset_peak("meta")


def test_host_blocks_are_aligned_to_64_bytes():
    storages = [sc.empty(3**power, "uint8") for power in range(16)]
    assert {storage.numpy().ctypes.data % 64 for storage in storages} == {0}


def test_a_dropped_block_serves_any_dtype_on_its_own_device_alone(install_backend):
    spy = Spy(install_backend)
    sc.empty(1000, "float32", spy.first)
    sc.empty(2000, "int16", spy.first)
    assert spy.calls == ["allocate"]
    sc.empty(1000, "float32", spy.second)
    assert spy.calls == ["allocate"] * 2


def test_live_storages_never_share_a_block():
    live = {}
    for number in range(300):
        live[number * number % 37] = number, sc.full(100, number, "int32")
        assert all(storage[:1].tolist() == [value] for value, storage in live.values())


def test_growing_buffers_keep_reserved_within_twice_the_peak():
    sc.empty_cache("meta")
    sc.reset_peak("meta")
    for step in range(60):
        storage = sc.empty(int(8 * MIB * 1.04**step), "uint8", "meta")
        stats = sc.memory_stats("meta")
        assert storage.nbytes <= stats.reserved_bytes <= 2 * stats.peak_bytes
        del storage


def test_the_cache_stays_bounded_though_nobody_asks_for_statistics(install_backend):
    spy = Spy(install_backend, *EVERYTHING)
    for step in range(60):
        nbytes = int(16384 * 1.04**step)
        sc.zeros(nbytes, "uint8", spy.first).tobytes()
        assert sum(spy.live.values()) <= 2 * nbytes * 1.0625


def test_the_cache_keeps_an_eighth_of_the_device_and_drops_the_oldest(install_backend):
    spy = Spy(install_backend, total_bytes=8 * 3 * 4096)
    storages = [sc.empty(4096, "uint8", spy.first) for _ in range(5)]
    blocks = list(spy.live)
    while storages:
        del storages[0]
    assert sc.memory_stats(spy.first).cached_bytes == 3 * 4096
    assert list(spy.live) == blocks[2:]


def test_empty_cache_frees_the_dropped_blocks_of_one_device_or_of_all(install_backend):
    spy = Spy(install_backend)
    kept = sc.full(8, 3, device=spy.first)
    for device in (spy.first, spy.second):
        sc.empty(8, device=device)
    sc.empty_cache(spy.first)
    assert len(spy.live) == 2
    sc.empty_cache()
    assert len(spy.live) == 1
    assert kept.tolist() == [3] * 8


def test_a_block_is_freed_only_after_its_work(install_backend):
    spy = Spy(install_backend, *EVERYTHING)
    source = sc.full(8, 3, device=spy.first)
    with sc.stream(spy.second):
        moved = source.to(spy.second)
    del source
    assert sc.memory_stats(spy.first).allocated_bytes == 0
    sc.empty_cache(spy.first)
    assert len(spy.live) == 1
    assert moved.tolist() == [3] * 8


@pytest.mark.parametrize(
    ("nbytes", "largest"), [(100_001, 100_001), (100_000, 100_001), (300, 300)]
)
def test_rounding_never_passes_the_largest_allocation(install_backend, nbytes, largest):
    spy = Spy(install_backend, max_allocation=largest)
    assert sc.zeros(nbytes, "uint8", spy.first).tobytes() == bytes(nbytes)
    assert max(spy.live.values()) <= largest
    with pytest.raises(sc.OutOfMemoryError, match="largest"):
        sc.empty(largest + 1, "uint8", spy.first)


@pytest.mark.parametrize("capabilities", [(), EVERYTHING, (backend.HostMemory,)])
def test_zero_length_work_never_reaches_a_backend(install_backend, capabilities):
    spy = Spy(install_backend, *capabilities)
    devices = ["cpu", spy.first, spy.second]
    windows = [sc.empty(4, device=device)[2:2] for device in devices]
    spy.calls.clear()
    made = [sc.zeros(0, device=device) for device in devices]
    made += [sc.asstorage([], "float32", spy.first, pinned=True), sc.empty(0, pinned_for=spy.first)]
    for target, source in itertools.product(windows + made, repeat=2):
        target.copy_from(source, non_blocking=True)
        target.fill(1)
        with target.native(write=True) as view:
            assert view.nbytes == 0
        assert source.to(target.device, "int8").clone().tolist() == []
    assert spy.calls == []
