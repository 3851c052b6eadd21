"""Pinned memory, and the staging that goes through it."""

import numpy as np
import pytest

import storage_core as sc
from storage_core.backend import PeerCopy, Pinning, Runtime, Streams

MIB = 1 << 20


@pytest.fixture
def locked(device):
    """Give a function that says how much memory the test has locked."""
    sc.synchronize()
    sc.empty_cache()
    before = sc.memory_stats(device).pinned_bytes
    yield lambda: sc.memory_stats(device).pinned_bytes - before
    sc.synchronize()
    sc.empty_cache()


def test_pinning_129_mib_locks_about_that_much_until_it_is_released(device, locked):
    storage = sc.empty(129 * MIB, "uint8", pinned_for=device)
    assert storage.is_pinned
    assert 129 * MIB <= locked() <= 129 * MIB * 1.0625
    del storage
    sc.empty_cache()
    assert locked() == 0


def test_staging_stays_bounded_while_uploads_outrun_the_device(device, locked, hold):
    source = np.arange(20 * MIB, dtype=np.int32)
    stream = sc.stream(device)
    hold(stream).open_soon()
    with stream:
        for _ in range(3):
            target = sc.asstorage(source, device=device, pinned=True)
            assert 0 < locked() <= 64 * MIB
            target.copy_from(source, non_blocking=True)
            assert locked() <= 64 * MIB
    assert np.array_equal(target.to_numpy(), source)


def test_pinning_does_not_wait_for_queued_work(device, locked, hold):
    stream = sc.stream(device)
    gate = hold(stream)
    with stream:
        assert sc.full(1000, 7, "uint8", pinned_for=device).is_pinned
    assert gate.is_shut


@pytest.mark.parametrize("nbytes", [1, 63, 4097])
def test_a_pinned_block_is_aligned_and_of_the_size_asked_for(backend, nbytes):
    block = backend.capability(0, Pinning).allocate(nbytes)
    assert (block.view.nbytes, block.view.readonly) == (nbytes, False)
    assert np.asarray(block.view).ctypes.data % 64 == 0
    block.free()


@pytest.mark.parametrize("shared", [True, False], ids=["host memory", "memory of its own"])
def test_staging_is_asked_for_only_by_a_device_with_memory_of_its_own(backend, shared):
    backend.capability(0, Runtime).shares_host_memory = shared
    assert (backend.capability(0, Pinning).stage_from is None) == shared

    source, target = backend.allocate(0, 64), backend.allocate(1, 64)
    stream = backend.capability(1, Streams).create()
    outcome = backend.capability(1, PeerCopy).copy_peer(target, 0, source, 0, 64, stream)
    stream.synchronize()
    assert outcome is (None if shared else NotImplemented)
