"""What CUDA transfers wait for, lock and move. Missing waits are the subject of scenarios.py."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import storage_core as sc
from tests.backends.cuda import foreign

pytestmark = pytest.mark.usefixtures("cuda")

MIB = 2**20
VALUES = np.arange(256, dtype=np.int32)


def test_non_blocking_copies_return_while_their_stream_is_held_back(simulator):
    source, back = sc.asstorage(VALUES).pin("cuda"), sc.zeros(256, "int32", pinned_for="cuda")
    with simulator.hold():
        back.copy_from(source.to("cuda", non_blocking=True), non_blocking=True)
    assert back.tolist() == VALUES.tolist()


def test_array_may_be_overwritten_and_dropped_while_its_upload_is_held_back(simulator):
    array, target = VALUES.copy(), sc.empty(256, "int32", "cuda")
    with simulator.hold():
        target.copy_from(array, non_blocking=True)
        array[:] = 0
        del array
    assert target.tolist() == VALUES.tolist()


def test_device_copy_runs_on_the_users_stream_and_no_other():
    source, target = sc.full(8, 7, "uint8", "cuda"), sc.zeros(8, "uint8", "cuda")
    address, theirs = foreign.address_of(target), foreign.new_stream()
    sc.synchronize("cuda")
    foreign.delay()
    with sc.stream("cuda", native=theirs):
        target.copy_from(source)
    assert foreign.read(address, 8, theirs) == {7}


def test_pinning_129_mib_locks_about_that_much_until_it_is_released(simulator):
    before = simulator.memory.used["pinned"]
    storage = sc.empty(129 * MIB, "uint8", pinned_for="cuda")
    assert 129 * MIB <= simulator.memory.used["pinned"] - before <= 129 * MIB * 1.0625
    del storage
    sc.empty_cache()
    assert simulator.memory.used["pinned"] == before


def test_large_array_uploaded_in_a_tight_loop_needs_at_most_64_mib_of_staging():
    array = np.arange(5 * MIB + 3, dtype=np.int32)
    target = sc.empty(len(array), "int32", "cuda")
    before = sc.memory_stats("cuda").pinned_bytes
    foreign.delay()
    for _ in range(5):
        array += 1
        target.copy_from(array, non_blocking=True)
        assert 0 < sc.memory_stats("cuda").pinned_bytes - before <= 64 * MIB
    assert np.array_equal(target.to_numpy(), array)


@pytest.mark.usefixtures("two_devices")
def test_peer_copy_follows_its_source_and_skips_the_host():
    def moved():
        return sc.memory_stats("cuda:0").downloaded_bytes, sc.memory_stats("cuda:1").uploaded_bytes

    source = sc.asstorage(VALUES, device="cuda:0")
    before = moved()
    foreign.delay()
    source[3:5].fill(-1)
    copy = source[2:6].to("cuda:1")
    source.fill(0)
    sc.synchronize("cuda:0")
    assert moved() == before
    assert copy.tolist() == [2, -1, -1, 5]


@pytest.mark.usefixtures("two_devices")
def test_memory_pinned_for_one_device_goes_straight_to_another(simulator):
    source = sc.asstorage(VALUES).pin("cuda:0")
    with simulator.hold(device=1):
        target = source.to("cuda:1", non_blocking=True)
        assert sc.memory_stats("cuda:1").pinned_bytes == 0
    source.fill(0)
    assert target.tolist() == VALUES.tolist()


def test_new_threads_use_any_device_and_keep_their_current_one(cuda):
    count = cuda.runtime.getDeviceCount()

    def work(number):
        device, current = f"cuda:{number % count}", number // 2 % count
        if current:
            cuda.runtime.setDevice(current)
        with sc.stream(device):
            halves = sc.full(64, number + 0.5, device=device).to(dtype="float16")
        return halves.tolist() == [number + 0.5] * 64 and cuda.runtime.getDevice() == current

    for number in range(4):
        with ThreadPoolExecutor(1) as thread:
            assert thread.submit(work, number).result()
