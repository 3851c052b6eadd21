"""What happens at the limit, and when the device is full."""

import pytest

import storage_core as sc
from tests.support.spy import EVERYTHING, Spy

KIB, MIB = 2**10, 2**20


@pytest.fixture
def spy(install_backend):
    return Spy(install_backend, *EVERYTHING)


def take(nbytes, device):
    return sc.empty(nbytes, "uint8", device)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_cached_block_gives_way_to_a_larger_one(device):
    sc.set_limit(device, "1GiB")
    try:
        take(600 * MIB, device)
        storage = take(800 * MIB, device)
        assert storage.nbytes <= sc.memory_stats(device).reserved_bytes <= 1024 * MIB
        del storage
    finally:
        sc.set_limit(device, None)
        sc.reset_peak(device)


def test_the_limit_can_be_reached_and_its_refusal_gives_the_figures(spy):
    sc.set_limit(spy.first, "1 MiB")
    held = [take(512 * KIB, spy.first)]
    with pytest.raises(sc.OutOfMemoryError) as caught:
        take(800 * KIB, spy.first)
    words = spy.first, "800 KiB", "512 KiB", "1 MiB", "set_limit"
    assert all(word in str(caught.value) for word in words)
    held += [take(512 * KIB, spy.first), take(2 * MIB, spy.second)]
    assert sc.memory_stats(spy.first).reserved_bytes == MIB


def test_none_lifts_the_limit(spy):
    sc.set_limit(spy.first, 0)
    assert len(take(0, spy.first)) == 0
    with pytest.raises(sc.OutOfMemoryError):
        take(1, spy.first)
    sc.set_limit(spy.first, None)
    assert len(take(MIB, spy.first)) == MIB


def test_a_lower_limit_empties_the_cache_and_spares_live_storages(spy):
    kept = sc.full(KIB, 1, "uint8", spy.first)
    take(4 * KIB, spy.first)
    sc.set_limit(spy.first, 512)
    assert list(spy.live.values()) == [KIB]
    assert kept.tolist() == [1] * KIB
    del kept
    with pytest.raises(sc.OutOfMemoryError):
        take(KIB, spy.first)
    assert not spy.live


@pytest.mark.parametrize("limit", [-1, 1.5, True, "", "-1", "GiB", "2 G", "1e3", "2GiBs", b"1"])
def test_a_malformed_limit_leaves_the_old_one(spy, limit):
    sc.set_limit(spy.first, KIB)
    with pytest.raises(sc.InvalidArgumentError):
        sc.set_limit(spy.first, limit)
    with pytest.raises(sc.OutOfMemoryError, match="1 KiB"):
        take(2 * KIB, spy.first)


@pytest.mark.parametrize("bound", ["limit", "device"])
def test_an_allocation_waits_for_pending_frees(spy, bound):
    if bound == "limit":
        sc.set_limit(spy.first, 64 * KIB)
    else:
        spy.room = 64 * KIB
    with sc.stream(spy.first):
        kept = sc.full(40 * KIB, 5, "uint8", spy.first)[:8].clone()
    assert len(take(48 * KIB, spy.first)) == 48 * KIB
    assert kept.tolist() == [5] * 8


def test_a_full_device_is_asked_twice_and_its_refusal_gives_the_figures(spy):
    spy.room = 64 * KIB
    held = take(32 * KIB, spy.first)
    spy.calls.clear()
    with pytest.raises(sc.OutOfMemoryError, match=r"48 KiB.*32 KiB") as caught:
        take(48 * KIB, spy.first)
    assert spy.calls == ["allocate"] * 2
    assert str(caught.value.__cause__) == "no room"
    stats = sc.memory_stats(spy.first)
    assert stats.allocated_bytes == stats.peak_bytes == held.nbytes


def test_an_overlapping_copy_that_finds_no_scratch_changes_nothing(spy):
    storage = sc.asstorage(range(256), "int32", spy.first)
    sc.set_limit(spy.first, storage.nbytes)
    with pytest.raises(sc.OutOfMemoryError):
        storage[1:].copy_from(storage[:-1])
    assert storage.tolist() == list(range(256))


def test_a_converting_upload_needs_room_for_its_result_alone(spy):
    sc.set_limit(spy.first, 64 * KIB)
    moved = sc.full(32 * KIB, 2, "float64").to(spy.first, "float16")
    assert moved.to("cpu", "float64").tolist() == [2] * (32 * KIB)
