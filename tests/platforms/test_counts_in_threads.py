"""Counts stay exact while threads really run at once, as they do without the GIL."""

import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import storage_core as sc
from storage_core.testing.threads import together
from tests.support.spy import Spy

THREADS = 4


def test_threads_that_read_a_count_do_not_add_to_it():
    storage = sc.zeros(8)
    view, seen = storage.view(), set()
    together(*[lambda: seen.update({view.ref_count for _ in range(50_000)})] * THREADS)
    assert seen == {2}


def test_threads_that_ask_about_exports_are_not_taken_for_one():
    storage, seen = sc.zeros(8), set()
    storage.numpy()
    has_exports = storage._view.allocation.has_exports
    together(*[lambda: seen.update({has_exports() for _ in range(50_000)})] * THREADS)
    assert seen == {False}


def test_views_and_exports_made_in_many_threads_are_each_counted_once():
    storage, kept = sc.zeros(8), []

    def job():
        for _ in range(500):
            storage.view().numpy()
            kept.extend([storage.view(), storage.numpy()])

    together(*[job] * THREADS)
    assert storage.ref_count == 1 + THREADS * 1000
    kept.clear()
    assert storage.is_unique
    assert not storage._view.allocation.has_exports()


def test_no_allocation_or_transfer_is_missing_from_the_statistics(install_backend):
    device = Spy(install_backend).first

    def job():
        for _ in range(200):
            sc.zeros(64, "uint8").to(device).tobytes()

    together(*[job] * THREADS)
    stats = sc.memory_stats(device)
    assert (stats.hits + stats.misses, stats.allocated_bytes) == (THREADS * 200, 0)
    assert stats.uploaded_bytes == stats.downloaded_bytes == THREADS * 200 * 64


@pytest.mark.parametrize("in_a_cycle", [False, True])
def test_memory_made_by_a_sleeping_thread_is_found_before_a_refusal(install_backend, in_a_cycle):
    device, held = Spy(install_backend).first, []
    sc.set_limit(device, 4096)
    with ThreadPoolExecutor(1) as maker:
        maker.submit(lambda: held.append(sc.empty(4096, "uint8", device))).result()
        time.sleep(0.05)
        held.append(held if in_a_cycle else None)
        held = None
        assert sc.empty(4096, "uint8", device).nbytes == 4096


def test_garbage_is_found_while_another_thread_is_in_a_collection(install_backend):
    device, collecting = Spy(install_backend).first, threading.Event()
    sc.set_limit(device, 4096)
    cycle = [sc.empty(4096, "uint8", device)]
    cycle.append(cycle)

    class Slow:
        def __del__(self):
            collecting.set()
            time.sleep(0.1)

    def collect():
        slow = Slow()
        slow.itself = slow
        del slow
        gc.collect()

    with ThreadPoolExecutor(1) as other:
        other.submit(collect)
        assert collecting.wait(60)
        del cycle
        assert sc.empty(4096, "uint8", device).nbytes == 4096


def test_threads_save_and_load_at_once(tmp_path):
    def job(number):
        values, path = np.arange(3 * 2**20, dtype="i4") + number, tmp_path / str(number)
        sc.save(path, {"w": values})
        assert np.array_equal(sc.load(path)["w"].numpy(), values)

    together(*[partial(job, number) for number in range(THREADS)])
