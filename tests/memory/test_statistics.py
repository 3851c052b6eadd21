"""The figures of `memory_stats`."""

import dataclasses

import numpy as np

import storage_core as sc
from tests.support.spy import EVERYTHING, Spy


def figures(device):
    """Return the figures that are not zero."""
    stats = dataclasses.asdict(sc.memory_stats(device))
    assert stats.pop("reserved_bytes") == stats["allocated_bytes"] + stats["cached_bytes"]
    return {name.removesuffix("_bytes"): value for name, value in stats.items() if value}


def test_the_figures_follow_a_block_through_its_life(install_backend):
    spy = Spy(install_backend)
    assert figures(spy.first) == {}
    storage = sc.empty(1024, device=spy.first)
    assert figures(spy.first) == {"allocated": 4096, "peak": 4096, "misses": 1}
    del storage
    assert figures(spy.first) == {"cached": 4096, "peak": 4096, "misses": 1}
    storage = sc.empty(1024, device=spy.first)
    assert figures(spy.first) == {"allocated": 4096, "peak": 4096, "misses": 1, "hits": 1}
    del storage
    sc.empty_cache(spy.first)
    assert figures(spy.first) == {"peak": 4096, "misses": 1, "hits": 1}
    assert figures(spy.second) == {}


def test_the_peak_counts_only_what_was_alive_together(install_backend):
    device = Spy(install_backend).first
    for count in (1024, 2048, 1024, 512):
        sc.empty(count, device=device)
    assert sc.memory_stats(device).peak_bytes == 8192


def test_reset_peak_restarts_from_what_is_alive(install_backend):
    device = Spy(install_backend).first
    kept = sc.empty(1024, device=device)
    sc.empty(4096, device=device)
    sc.reset_peak(device)
    assert sc.memory_stats(device).peak_bytes == kept.nbytes
    sc.empty(1024, device=device)
    assert sc.memory_stats(device).peak_bytes == 2 * kept.nbytes


def test_a_dropped_block_that_awaits_its_stream_counts_as_cached(install_backend):
    spy = Spy(install_backend, *EVERYTHING)
    sc.zeros(1024, device=spy.first)
    assert figures(spy.first) == {"cached": 4096, "peak": 4096, "misses": 1}
    assert not [name for name in spy.calls if name.endswith("synchronize")]


def test_adopted_memory_is_not_counted(install_backend):
    spy = Spy(install_backend, *EVERYTHING)
    sc.from_native(np.zeros(64, "uint8"), 16, "float32", spy.first).fill(1)
    sc.empty_cache(spy.first)
    assert figures(spy.first) == {}
    assert "free" not in spy.calls


def test_pinned_memory_is_counted_for_its_device_and_not_for_cpu(install_backend):
    spy = Spy(install_backend, *EVERYTHING)
    before = sc.memory_stats("cpu")
    pinned = sc.empty(1024, pinned_for=spy.first)
    assert figures(spy.first) == {"pinned": pinned.nbytes}
    assert sc.memory_stats("cpu").allocated_bytes <= before.allocated_bytes
    del pinned
    sc.empty_cache(spy.first)
    assert (figures(spy.first), spy.live) == ({}, {})
