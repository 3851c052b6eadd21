"""Whose turn it is when threads wait for guards, and whom a release wakes."""

import contextlib
import sys
import threading
import time

import pytest

import storage_core as sc
from tests.memory.holders import PATIENCE_SECONDS, held_elsewhere, start, wait_until
from tests.memory.stalling import count_calls

# Well under the time for which a reader yields to a writer.
MOMENT = 0.02


def start_and_let_it_wait(job):
    began = threading.Event()
    future = start(lambda: (began.set(), job())[1])
    began.wait(PATIENCE_SECONDS)
    time.sleep(MOMENT)
    return future


def read(storage, timeout=None):
    with storage.reading(timeout=timeout) as array:
        return array.tolist()


def test_a_writer_gets_its_turn_among_readers_that_overlap():
    storage, stop, entered, turns = sc.zeros(4), threading.Event(), threading.Condition(), []

    def read_in_turns():
        # Each leaves once two more have entered, so only a reader that yields makes a gap.
        while not stop.is_set():
            with storage.reading(), entered:
                turns.append(None)
                entered.notify_all()
                relieved = len(turns) + 2
                entered.wait_for(lambda relieved=relieved: len(turns) >= relieved, 3 * MOMENT)

    readers = [start(read_in_turns) for _ in range(3)]
    try:
        wait_until(lambda: len(turns) > 10)
        with storage.writing(timeout=2) as array:
            array[:] = 1
    finally:
        stop.set()
        for reader in readers:
            reader.result(PATIENCE_SECONDS)
    assert storage.tolist() == [1] * 4


def test_a_new_reader_lets_a_waiting_writer_go_first():
    def value_that_the_reader_sees():
        storage = sc.zeros(1)
        with storage.reading():
            writer = start_and_let_it_wait(lambda: storage.fill(1))
            reader = start_and_let_it_wait(lambda: read(storage))
        writer.result(PATIENCE_SECONDS)
        return reader.result(PATIENCE_SECONDS)

    # On a busy machine, the reader's patience may run out now and then.
    assert [value_that_the_reader_sees() for _ in range(7)].count([1]) >= 4


@contextlib.contextmanager
def read_here_while_a_writer_waits(storage):
    with storage.reading():
        writer = start_and_let_it_wait(lambda: storage.fill(1))
        yield
        assert not writer.done()
    writer.result(PATIENCE_SECONDS)
    assert storage.tolist() == [1]


@pytest.mark.parametrize("timeout", [None, 0, 0.01, 20])
def test_a_reader_goes_ahead_of_a_writer_that_cannot_start(timeout):
    storage = sc.zeros(1)
    with read_here_while_a_writer_waits(storage):
        assert start(lambda: read(storage, timeout)).result(5) == [0]


def test_a_thread_can_read_again_while_a_writer_waits_for_it():
    storage = sc.zeros(1)
    with read_here_while_a_writer_waits(storage):
        assert read(storage) == storage.clone().tolist() == [0]


@pytest.mark.parametrize("yields_first", [True, False])
def test_a_cycle_that_only_the_queue_closes_is_no_deadlock(yields_first):
    """We wait for a reader, which yields to a writer, which waits for us."""
    contested, other, holding = sc.zeros(1), sc.zeros(1), threading.Event()

    def copy_over():
        with other.writing() as array:
            holding.set()
            time.sleep(0 if yields_first else 2 * MOMENT)
            array[:] = read(contested)[0] + 5

    with read_here_while_a_writer_waits(contested):
        reader = start_and_let_it_wait(copy_over)
        holding.wait(PATIENCE_SECONDS)
        assert read(other, timeout=5) == [5]
        reader.result(PATIENCE_SECONDS)


def test_a_reader_that_has_yielded_still_waits_for_a_held_guard():
    storage = sc.zeros(1)
    with held_elsewhere(storage.writing()):
        writer = start_and_let_it_wait(lambda: storage.fill(1))
        with pytest.raises(sc.BorrowError):
            read(storage, timeout=0.3)
    writer.result(PATIENCE_SECONDS)


class Crowd:
    """Threads that each wait to fill a storage of their own, whose guard this thread holds."""

    def __init__(self, size):
        self.steps = [0] * size
        storages = [sc.zeros(1) for _ in range(size)]
        self._guards = [contextlib.ExitStack() for _ in storages]
        for guard, storage in zip(self._guards, storages, strict=True):
            guard.enter_context(storage.writing())
        self._threads = [start(self._job(*pair)) for pair in enumerate(storages)]
        wait_until(lambda: all(self.steps))

    def _job(self, number, storage):
        def note(*event):
            self.steps[number] += 1

        def fill():
            sys.setprofile(note)
            (lambda: storage.fill(1))()

        return fill

    def woken_by(self, work):
        """List the threads that run any Python because of `work`."""
        before = None
        while before != self.steps:
            before = self.steps[:]
            time.sleep(0.1)
        work()
        time.sleep(0.1)
        return [number for number, steps in enumerate(self.steps) if steps != before[number]]

    def release(self, number):
        self._guards[number].close()
        self._threads[number].result(PATIENCE_SECONDS)

    def close(self):
        for number in range(len(self._guards)):
            self.release(number)


def test_work_on_another_storage_wakes_no_waiter_and_costs_the_same():
    storage = sc.zeros(4)

    def work():
        storage.fill(2)
        storage.clone()
        read(storage)

    work()
    work()
    alone = count_calls(work)
    with contextlib.closing(Crowd(100)) as crowd:
        assert len(crowd.woken_by(work)) == 0
        assert count_calls(work) <= 1.25 * alone


def test_a_release_wakes_only_the_thread_that_waited_for_it():
    with contextlib.closing(Crowd(20)) as crowd:
        assert crowd.woken_by(lambda: crowd.release(7)) == [7]


def test_a_writer_gets_its_turn_among_long_reads_that_always_overlap():
    storage, stop = sc.zeros(1), threading.Event()

    def keep_reading(delay):
        time.sleep(delay)
        while not stop.is_set():
            with storage.reading():
                stop.wait(0.4)

    readers = [start(lambda delay=delay: keep_reading(delay)) for delay in (0, 0.13, 0.26)]
    time.sleep(0.3)
    try:
        with storage.writing(timeout=PATIENCE_SECONDS):
            assert not any(reader.done() for reader in readers)
    finally:
        stop.set()
