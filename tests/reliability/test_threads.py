"""Eight threads on shared storages, with the collector at its most eager."""

import functools
import gc
from random import Random

import numpy as np
import pytest

import storage_core as sc
from storage_core import backend
from storage_core._memory.garbage import collect_garbage
from storage_core.testing.threads import together
from tests.memory.holders import require_unguarded
from tests.support.parts import need_device
from tests.support.spy import EVERYTHING, Spy

THREADS = 8
DEVICES = ("cpu", "opencl:0", "opencl:1", "cuda:0")


@pytest.fixture(autouse=True)
def _eager_collector():
    thresholds = gc.get_threshold()
    gc.set_threshold(1, 1, 1)
    yield
    gc.set_threshold(*thresholds)


def in_threads(job, rounds):
    def work(number):
        random = Random(number)
        for _ in range(rounds):
            job(random)

    together(*[functools.partial(work, number) for number in range(THREADS)])


def drop_in_a_cycle(*objects):
    cycle = [*objects]
    cycle.append(cycle)


def require_uniform(array):
    assert array.min() == array.max(), "a torn copy"


def require_balanced(spy):
    collect_garbage()
    sc.empty_cache()
    for device in (spy.first, spy.second):
        stats = sc.memory_stats(device)
        assert (stats.allocated_bytes, stats.cached_bytes, stats.pinned_bytes) == (0, 0, 0)
    assert not spy.live


def test_no_copy_between_shared_storages_is_torn():
    count = 40_000
    before = [sc.memory_stats(need_device(device)).allocated_bytes for device in DEVICES]
    shared = [sc.zeros(count, device=device) for device in DEVICES]
    shared += [sc.zeros(count, pinned_for=device) for device in ("opencl:0", "cuda:0")]

    def job(random):
        target, source = random.choice(shared), random.choice(shared)
        value, action = random.randrange(100), random.randrange(6)
        with sc.stream(random.choice(DEVICES)):
            if action == 0:
                target.fill(value)
            elif action == 1:
                # Two operations, which only the guard makes one.
                with target.native(write=True):
                    target[: count // 2].fill(value)
                    target[count // 2 :].fill(value)
            elif action == 2:
                moved = source.to(target.device, "float16", non_blocking=True)
                drop_in_a_cycle(moved, source.view())
                require_uniform(moved.to_numpy().view("uint16"))
            elif action == 3:
                require_uniform(source.to_numpy())
            else:
                target.copy_from(source, non_blocking=action == 4)

    in_threads(job, 100)
    require_unguarded(*shared)
    for storage in shared:
        require_uniform(storage.to_numpy())
    del storage
    shared.clear()
    collect_garbage()
    after = [sc.memory_stats(device).allocated_bytes for device in DEVICES]
    assert all(now <= then for now, then in zip(after, before, strict=True))


def test_no_update_under_a_write_guard_is_lost():
    counters = sc.zeros(4, "int64")

    def job(random):
        with counters.writing() as array:
            array[:] = array.copy() + 1
        with counters[random.randrange(3) :].reading() as array:
            require_uniform(array)

    in_threads(job, 100)
    assert counters.tolist() == [THREADS * 100] * 4


def test_guards_taken_in_any_order_end_in_an_error_and_never_in_a_hang():
    storages, finished = [sc.zeros(8) for _ in range(3)], []

    def job(random):
        first, second, third = random.sample(storages, 3)
        try:
            with first.native(write=random.random() < 0.5):
                second.copy_from(third)
        except sc.BorrowError:
            return
        finished.append(True)

    in_threads(job, 100)
    assert finished
    require_unguarded(*storages)


@pytest.mark.parametrize("limit", [None, "1 MiB"])
def test_blocks_in_cycles_all_come_back_and_are_never_shared(install_backend, limit):
    spy = Spy(install_backend, *EVERYTHING, total_bytes=2**18)
    sc.set_limit(spy.first, limit)

    def job(random):
        value = random.randrange(256)
        storage = sc.full(random.choice((100, 100, 3000, 9000)), value, "uint8", spy.first)
        if random.random() < 0.2:
            random.choice((sc.empty_cache, sc.memory_stats, sc.reset_peak))(spy.first)
        assert np.all(storage.to_numpy() == value)
        drop_in_a_cycle(storage)

    in_threads(job, 60)
    stats = sc.memory_stats(spy.first)
    assert stats.hits + stats.misses == THREADS * 60
    require_balanced(spy)


def test_threads_that_share_a_tight_limit_are_never_refused_while_there_is_room(install_backend):
    spy = Spy(install_backend)
    sc.set_limit(spy.first, THREADS * 4096)

    def job(random):
        sc.empty(random.randrange(512, 4097), "uint8", spy.first)
        assert sc.memory_stats(spy.first).reserved_bytes <= THREADS * 4096

    in_threads(job, 150)
    require_balanced(spy)


@pytest.mark.parametrize(
    "use",
    [sc.empty_cache, sc.memory_stats, lambda device: sc.empty(100, "uint8", device)],
    ids=["empty_cache", "memory_stats", "empty"],
)
def test_a_users_finalizer_may_call_the_library(install_backend, use):
    spy, errors, finalizing = Spy(install_backend, backend.Fill), [], [True]

    class Finalized:
        """Leaves a successor, so that every collection runs a finalizer."""

        def __del__(self):
            try:
                use(spy.first)
            except Exception as error:
                errors.append(error)
            if finalizing:
                drop_in_a_cycle(Finalized())

    def job(random):
        value = random.randrange(256)
        held = [sc.full(random.choice((100, 900)), value, "uint8", spy.first) for _ in range(3)]
        assert all(set(storage.tobytes()) == {value} for storage in held)

    sc.memory_stats(spy.first)
    drop_in_a_cycle(Finalized())
    try:
        in_threads(job, 10)
    finally:
        finalizing.clear()
    assert not errors
    require_balanced(spy)
