"""The pool may hand out a block up to a quarter larger than the request. No figure shows that."""

import pytest

import storage_core as sc
from tests.support.spy import Spy

KIB = 2**10


@pytest.fixture
def spy(install_backend):
    return Spy(install_backend)


def take(spy, kib):
    return sc.empty(kib * KIB, "uint8", spy.first)


def cache(spy, *sizes):
    """Leave blocks of these sizes in the cache, under a peak that is high enough to keep them."""
    take(spy, 1024)
    sc.empty_cache(spy.first)
    storages = [take(spy, kib) for kib in sizes]
    del storages
    assert sc.memory_stats(spy.first).cached_bytes == sum(sizes) * KIB
    spy.calls.clear()


def block_size(storage):
    with storage.native(write=False) as view:
        assert view.byte_offset == 0
        return view.buffer.nbytes // KIB


@pytest.mark.parametrize(
    ("cached", "taken"),
    [((68,), 68), ((96,), 96), ((100,), 64), ((62,), 64), ((80, 72, 76), 72), ((68, 64, 72), 64)],
)
def test_the_smallest_cached_block_up_to_half_as_large_again_is_reused(spy, cached, taken):
    cache(spy, *cached)
    assert block_size(take(spy, 64)) == taken
    assert spy.calls.count("allocate") == (taken not in cached)


@pytest.mark.parametrize(
    ("wanted", "cached", "taken"), [(2048, 2560, 2560), (2048, 2688, 2048), (17408, 18432, 17408)]
)
def test_a_larger_request_takes_less_slack_or_none(install_backend, wanted, cached, taken):
    spy = Spy(install_backend, total_bytes=2**34)
    cache(spy, cached)
    assert block_size(take(spy, wanted)) == taken


def test_a_device_of_unknown_size_gives_no_slack_to_a_medium_request(spy):
    cache(spy, 2560)
    assert block_size(take(spy, 2048)) == 2048


def test_statistics_count_the_rounded_request_and_not_the_block(spy):
    cache(spy, 80)
    before = sc.memory_stats(spy.first)
    storage = sc.empty(64 * KIB - 100, "uint8", spy.first)
    stats = sc.memory_stats(spy.first)
    assert (stats.hits, stats.misses) == (before.hits + 1, before.misses)
    assert stats.allocated_bytes == stats.reserved_bytes == 64 * KIB
    assert stats.cached_bytes == 0
    sc.reset_peak(spy.first)
    assert sc.memory_stats(spy.first).peak_bytes == 64 * KIB
    assert storage.nbytes == 64 * KIB - 100


def test_a_dropped_block_is_cached_at_its_whole_size_again(spy):
    cache(spy, 80)
    assert block_size(take(spy, 64)) == 80
    stats = sc.memory_stats(spy.first)
    assert (stats.allocated_bytes, stats.cached_bytes) == (0, 80 * KIB)
    assert block_size(take(spy, 80)) == 80
    assert "allocate" not in spy.calls


def test_empty_cache_leaves_nothing_cached_while_a_larger_block_is_in_use(spy):
    cache(spy, 80, 200)
    storage = take(spy, 64)
    sc.empty_cache(spy.first)
    stats = sc.memory_stats(spy.first)
    assert (stats.cached_bytes, stats.reserved_bytes) == (0, 64 * KIB)
    assert list(spy.live.values()) == [80 * KIB]
    del storage
    sc.empty_cache(spy.first)
    assert (sc.memory_stats(spy.first).reserved_bytes, spy.live) == (0, {})


def test_a_dry_run_on_meta_gives_the_same_figures(spy):
    def figures(device):
        sc.reset_peak(device)
        base, alive, seen = sc.memory_stats(device).allocated_bytes, {}, []
        for step in range(200):
            alive[step % 7] = sc.empty(40_000 + step * 7919 % 30_000, "uint8", device)
            stats = sc.memory_stats(device)
            seen.append((stats.allocated_bytes - base, stats.peak_bytes - base))
        return seen

    assert figures(spy.first) == figures("meta")


def test_no_slack_is_taken_under_a_limit(spy):
    cache(spy, 80)
    sc.set_limit(spy.first, 128 * KIB)
    storages = [take(spy, 64), take(spy, 64)]
    assert [block_size(storage) for storage in storages] == [64, 64]
    assert sum(spy.live.values()) == 128 * KIB


def test_no_slack_is_taken_on_a_device_that_is_nearly_full(install_backend):
    spy = Spy(install_backend, total_bytes=1024 * KIB)
    spy.room = 1024 * KIB
    storages = [take(spy, 896)]
    take(spy, 80)
    storages += [take(spy, 64), take(spy, 64)]
    assert sum(spy.live.values()) == spy.room


def test_slack_does_not_cost_a_loop_its_largest_block_on_every_turn(install_backend):
    spy = Spy(install_backend, total_bytes=2**34)
    cache(spy, 80)
    misses = []
    for _ in range(4):
        storages = [take(spy, 4096), take(spy, 64)]
        while storages:
            del storages[0]
        stats = sc.memory_stats(spy.first)
        assert stats.cached_bytes <= stats.peak_bytes
        assert 4096 * KIB in spy.live.values()
        misses.append(stats.misses)
    assert misses[1] == misses[3]
