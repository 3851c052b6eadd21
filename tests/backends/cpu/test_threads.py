"""The thread pool, under concurrent callers and across fork."""

import sys
import sysconfig
import textwrap
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

from tests.backends.cpu.blocks import MIB, as_array
from tests.support.processes import run_python

pytestmark = pytest.mark.usefixtures("native")

needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's /proc")

PRELUDE = """
import os, signal, sys, threading, time
from storage_core_cpu import CpuBackend

MIB = 2**20
backend = CpuBackend()

def threads():
    return len(os.listdir("/proc/self/task"))

def threads_started_by_copy(nbytes):
    before, data, block = threads(), os.urandom(nbytes), backend.allocate(0, nbytes)
    block.write(0, memoryview(data), None)
    assert bytes(block.native) == data
    return threads() - before

def check_in_a_child():
    if (child := os.fork()) == 0:
        signal.alarm(30)
        os._exit(0 if threads_started_by_copy(MIB) == 2 else 1)
    assert os.waitpid(child, 0)[1] == 0

def keep_copying(stop):
    source, target = backend.allocate(0, 32 * MIB), backend.allocate(0, 32 * MIB)
    while not stop.is_set():
        target.copy_from(0, source, 0, 32 * MIB, None)
"""


def run(program, threads=3):
    settings = {"STORAGE_CORE_NUM_THREADS": str(threads)}
    run_python(PRELUDE + textwrap.dedent(program), env=settings, timeout=60)


def test_concurrent_callers_each_get_their_own_result(backend, fill):
    callers, nbytes = 6, MIB + 3
    source, target = backend.allocate(0, callers * nbytes), backend.allocate(0, callers * nbytes)

    def work(caller):
        offset = caller * nbytes
        for value in range(caller * 40, caller * 40 + 40):
            fill(source, offset, nbytes, bytes([value]), None)
            target.copy_from(offset, source, offset, nbytes, None)
            assert np.all(as_array(target)[offset : offset + nbytes] == value)

    with ThreadPoolExecutor(callers) as executor:
        list(executor.map(work, range(callers)))


@needs_proc
def test_workers_start_only_for_large_jobs_and_are_kept():
    run("""
        assert threads_started_by_copy(100_000) == 0
        assert threads_started_by_copy(4 * MIB) == 2
        assert threads_started_by_copy(4 * MIB) == 0
    """)


@needs_proc
def test_one_thread_means_no_workers():
    run("assert threads_started_by_copy(4 * MIB) == 0", threads=1)


@needs_proc
def test_idle_workers_sleep_and_a_job_wakes_them():
    run("""
        def sleeps(worker):
            while True:
                with open(f"/proc/self/task/{worker}/status") as file:
                    status = dict(line.split(":", 1) for line in file)
                if "sleeping" in status["State"]:
                    return int(status["voluntary_ctxt_switches"])
                time.sleep(0.001)

        before = set(os.listdir("/proc/self/task"))
        threads_started_by_copy(MIB)
        workers = set(os.listdir("/proc/self/task")) - before
        counts = {worker: sleeps(worker) for worker in workers}
        threads_started_by_copy(MIB)
        assert counts and all(sleeps(worker) > count for worker, count in counts.items())
    """)


def test_a_block_freed_during_jobs_and_views_goes_back_exactly_once(backend, native, fill):
    def use(block):
        with suppress(BufferError):
            for _ in range(200):
                fill(block, 0, 40_000, b"x", None)
                block.native.release()

    with ThreadPoolExecutor(4) as executor:
        for turn in range(50):
            owner = bytearray(40_000)
            block = native.adopt(owner, len(owner))
            works = [use, use, use, native.Block.free, native.Block.free]
            for future in [executor.submit(work, block) for work in works[turn % 3 :]]:
                future.result()
            owner.clear()  # A bytearray refuses this while it is still lent.


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="there is a GIL")
def test_importing_leaves_the_gil_off():
    run("assert not sys._is_gil_enabled()")


def test_a_large_job_releases_the_gil():
    run("""
        # The copying thread is never preempted, so only its jobs can let this one run again.
        sys.setswitchinterval(1000)
        stop = threading.Event()
        threading.Thread(target=keep_copying, args=[stop]).start()
        stop.set()
    """)


@needs_proc
def test_a_forked_child_starts_workers_of_its_own():
    run("""
        assert threads_started_by_copy(MIB) == 2
        check_in_a_child()
        assert threads_started_by_copy(MIB) == 0
    """)


@needs_proc
def test_a_child_forked_during_a_job_works():
    run("""
        # This thread now gets the GIL only while the other is inside a job.
        sys.setswitchinterval(1000)
        stop = threading.Event()
        threading.Thread(target=keep_copying, args=[stop], daemon=True).start()
        for _ in range(10):
            check_in_a_child()
        stop.set()
    """)
