"""Many readers or one writer for each byte, and an error in place of each deadlock."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import storage_core as sc
from tests.memory.holders import (
    PATIENCE_SECONDS,
    held_elsewhere,
    require_unguarded,
    start,
    wait_until,
    waiters,
)
from tests.support.parts import need_device

READS = {
    "clone": sc.Storage.clone,
    "tolist": sc.Storage.tolist,
    "tobytes": sc.Storage.tobytes,
    "convert": lambda s: s.to(dtype="float16"),
    "source": lambda s: sc.empty(len(s)).copy_from(s),
    "strided source": lambda s: sc.astensor(s)[::-2].clone(),
    "reading": lambda s: enter(s.reading()),
    "native read": lambda s: enter(s.native(write=False)),
}
WRITES = {
    "fill": lambda s: s.fill(1),
    "target": lambda s: s.copy_from([1] * len(s)),
    "overlap": lambda s: s[1:].copy_from(s[:-1]),
    "writing": lambda s: enter(s.writing()),
    "native write": lambda s: enter(s.native(write=True)),
}
OPERATIONS = READS | WRITES
ranges = st.lists(st.integers(0, 8), min_size=2, max_size=2).map(sorted)


def enter(guard):
    with guard:
        pass


def is_granted(guard):
    try:
        enter(guard)
    except sc.BorrowError:
        return False
    return True


def test_reading_is_read_only_and_writing_writes_through():
    storage = sc.zeros(4)
    with storage[1:3].writing() as array:
        array[:] = 5
    with storage.reading() as array:
        assert array.tolist() == [0, 5, 5, 0]
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 1


@given(ranges, st.booleans(), ranges, st.booleans())
def test_guards_clash_only_where_bytes_overlap_and_one_writes(held, writes, wanted, wants_write):
    storage = sc.zeros(8, "int16")
    overlap = max(2 * held[0], wanted[0] + 3) < min(2 * held[1], wanted[1] + 3)
    window = storage.view("uint8")[wanted[0] + 3 : wanted[1] + 3]
    with held_elsewhere(storage[held[0] : held[1]].native(write=writes)):
        granted = is_granted(window.native(write=wants_write, timeout=0))
    assert granted == (not overlap or not (writes or wants_write))


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("writer", [True, False], ids=["writer", "reader"])
def test_an_operation_waits_for_the_guards_that_exclude_it(name, writer):
    storage = sc.zeros(8)
    with held_elsewhere(storage[3:4].native(write=writer)):
        job = start(lambda: OPERATIONS[name](storage))
        wait_until(lambda: job.done() or waiters())
        assert job.done() == (name in READS and not writer)
    job.result(PATIENCE_SECONDS)
    require_unguarded(storage)


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_thread_may_do_anything_under_its_own_write_guard(name):
    storage = sc.zeros(8)
    with storage.writing():
        OPERATIONS[name](storage)
        assert not start(lambda: is_granted(storage.reading(timeout=0))).result(PATIENCE_SECONDS)
    require_unguarded(storage)


@pytest.mark.parametrize("name", WRITES)
def test_writing_under_ones_own_read_guard_raises(name):
    storage = sc.zeros(8)
    with storage[:4].reading():
        with pytest.raises(sc.BorrowError):
            WRITES[name](storage)
        assert storage.tolist() == [0] * 8
        WRITES[name](storage[4:])
    require_unguarded(storage)


def test_leaving_one_of_two_equal_guards_keeps_the_other():
    storage = sc.zeros(8)
    with storage.reading():
        enter(storage.reading())
        assert not is_granted(storage.writing())


@pytest.mark.parametrize(
    "guard",
    [sc.Storage.reading, sc.Storage.writing, functools.partial(sc.Storage.native, write=False)],
)
def test_a_wait_past_its_timeout_raises(guard):
    storage = sc.zeros(8)
    with held_elsewhere(storage.writing()), pytest.raises(sc.BorrowError, match=r"0\.01 s"):
        enter(guard(storage, timeout=0.01))
    require_unguarded(storage)


@pytest.mark.parametrize("timeout", [1e6, 1e300, float("inf")])
def test_a_wait_within_its_timeout_succeeds(timeout):
    storage = sc.zeros(8)
    with storage.writing():
        job = start(lambda: is_granted(storage.reading(timeout=timeout)))
        wait_until(lambda: job.done() or waiters())
    assert job.result(PATIENCE_SECONDS)


def test_an_exception_releases_the_guard():
    storage = sc.zeros(8)
    with pytest.raises(KeyError) as caught, storage.writing():
        raise KeyError("held")
    require_unguarded(storage)
    assert caught.value.args == ("held",)


def test_a_waiting_copy_holds_neither_of_its_ends():
    target, source = sc.zeros(8), sc.full(8, 1)
    with source.writing():
        job = start(lambda: target.copy_from(source))
        wait_until(waiters)
        source.copy_from(target)
        source.fill(2)
    job.result(PATIENCE_SECONDS)
    assert target.tolist() == [2] * 8


@pytest.mark.parametrize("device", ["cpu", "opencl:0"])
@pytest.mark.parametrize("threads", [2, 3, 5])
def test_only_the_wait_that_would_close_a_cycle_raises(threads, device):
    storages = [sc.zeros(8, device=need_device(device)) for _ in range(threads)]
    all_hold = threading.Barrier(threads)

    def copy_from_neighbour(number):
        with storages[number].native(write=True):
            all_hold.wait()
            storages[number].copy_from(storages[number - 1])

    jobs = [start(functools.partial(copy_from_neighbour, number)) for number in range(threads)]
    errors = [error for job in jobs if (error := job.exception(PATIENCE_SECONDS))]
    assert [type(error) for error in errors] == [sc.BorrowError]
    require_unguarded(*storages)


def test_a_chain_of_waits_is_not_a_cycle():
    first, second = sc.zeros(8), sc.zeros(8)

    def relay():
        with second.writing():
            second.copy_from(first)

    with first.writing() as array:
        middle = start(relay)
        wait_until(lambda: waiters() == 1)
        last = start(second.tolist)
        wait_until(lambda: last.done() or waiters() == 2)
        array[:] = 4
    middle.result(PATIENCE_SECONDS)
    assert last.result(PATIENCE_SECONDS) == [4] * 8


@pytest.mark.parametrize("export", [sc.Storage.numpy, np.from_dlpack])
def test_an_import_of_our_own_export_shares_its_guards(export):
    storage = sc.zeros(8)
    again = sc.asstorage(export(storage)[4:])
    with held_elsewhere(storage[:5].writing()):
        assert not is_granted(again.reading(timeout=0))
        assert is_granted(again[1:].reading(timeout=0))


def test_two_imports_of_foreign_memory_share_no_guards():
    data = np.zeros(8)
    with sc.asstorage(data).reading():
        sc.asstorage(data).fill(1)
    assert data.tolist() == [1] * 8


def test_numpy_is_unguarded():
    storage = sc.zeros(2)
    with held_elsewhere(storage.writing()):
        assert start(storage.numpy).result(PATIENCE_SECONDS).tolist() == [0, 0]


def test_a_new_thread_does_not_inherit_the_guard_of_one_that_ended():
    storage = sc.zeros(4)
    left_open = storage.writing()
    with ThreadPoolExecutor(1) as first:
        first.submit(left_open.__enter__).result()
    with ThreadPoolExecutor(1) as second, pytest.raises(sc.BorrowError, match="another thread"):
        second.submit(storage.writing(timeout=0).__enter__).result()
    left_open.__exit__(None, None, None)
