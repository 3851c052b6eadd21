"""The model test under limits that spill to disk, with threads, finalizers, interrupts and forks.

It runs in a process of its own, where a hang shows every thread's stack and fails.
"""

import contextlib
import dis
import faulthandler
import gc
import os
import signal
import sys
import threading
from random import Random

import numpy as np

import storage_core as sc
from storage_core._memory.garbage import collect_garbage
from tests.ipc.forking import assert_refused, in_child
from tests.reliability.world import OPERATIONS, World

KIB = 1024
BALLAST = 48 * KIB
# The CUDA simulator is Python code, which an interrupt or a finalizer would leave in pieces.
# PyOpenCL itself aborts if threads use it with the GIL forced off.
DEVICES = ("cpu",) if os.environ.get("PYTHON_GIL") == "0" else ("cpu", "opencl:0", "opencl:1")

problems, interrupts = [], []


class Garbage:
    """A cycle whose finalizer copies a storage, on whichever thread the collector runs."""

    finalized = 0

    def __init__(self, device, value):
        self.storage, self.value = sc.full(4 * KIB, value, "uint8", device), value
        self.itself = self

    def __del__(self):
        with contextlib.suppress(AttributeError):  # It was interrupted before it had one.
            assert (self.storage.clone().to_numpy() == self.value).all()
            Garbage.finalized += 1


def note_unraisable(failure):
    # Python drops an interrupt that lands in a finalizer.
    if failure.exc_type is not KeyboardInterrupt:
        problems.append(failure.exc_value)


def keep_numpys_error_state():
    """Python 3.11 can crash if a finalizer calls NumPy as `np.errstate` unsets its variable."""
    np.seterr()


def model(seed, operations, ballast):
    keep_numpys_error_state()
    try:
        random, world = Random(seed), World(DEVICES)
        while world.performed < operations or len(interrupts) < operations // 20:
            world.perform(random.choice(OPERATIONS), random)
            if random.random() < 0.2:
                Garbage(random.choice(DEVICES), random.randrange(256))
                value = random.randrange(len(ballast))
                assert (ballast[value].clone().to_numpy() == value).all()
        world.close()
    except BaseException as error:
        problems.append(error)


def churn(random, ballast):
    """Move memory about, and change no value."""
    for _ in range(20):
        storage = random.choice(ballast)
        with contextlib.suppress(sc.BorrowError):  # Another thread has it in a `native` block.
            sc.spill(storage)
        sc.prefetch(random.choice(ballast))
        storage.clone()


def interrupt(_, frame):
    # Python 3.14 itself skips `__exit__` after an interrupt just as `__enter__` has returned.
    if frame.f_code.co_code[frame.f_lasti - 2] != dis.opmap.get("LOAD_SPECIAL"):
        raise KeyboardInterrupt


def fork_and_read(ballast):
    @in_child
    def _():
        gc.disable()  # The finalizers of the parent's garbage would be refused too.
        for value, storage in enumerate(ballast):
            if storage.is_cpu:
                assert (storage.to_numpy() == value).all()
            else:
                assert_refused(storage.tolist, storage.clone)


def run(operations, seed=0):
    faulthandler.dump_traceback_later(20 + operations / 20, exit=True)
    assert sc.load  # Its imports add hooks to fork, which must not happen in the middle of one.
    keep_numpys_error_state()
    sys.unraisablehook = note_unraisable
    sys.setswitchinterval(1e-4)
    gc.collect()
    gc.freeze()
    gc.set_threshold(50, 2, 2)
    signal.signal(signal.SIGALRM, interrupt)
    for device in DEVICES:
        sc.set_limit(device, (1536 if device == "cpu" else 640) * KIB, spill=True)
    ballast = [sc.full(BALLAST, n, "uint8", DEVICES[n % len(DEVICES)]) for n in range(96)]
    threads = [
        threading.Thread(target=model, args=(f"{seed} {n}", operations, ballast), daemon=True)
        for n in range(2)
    ]
    for thread in threads:
        thread.start()
    random = Random(seed)
    while any(thread.is_alive() for thread in threads) and not problems:
        try:
            signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 5e-3))
            churn(random, ballast)
            signal.setitimer(signal.ITIMER_REAL, 0)
        except KeyboardInterrupt:
            interrupts.append(None)
            if len(interrupts) % 100 == 1:
                fork_and_read(ballast)
    gc.collect()
    if problems:
        raise problems[0]
    assert all((storage.to_numpy() == n).all() for n, storage in enumerate(ballast))
    assert Garbage.finalized > operations // 50
    assert all(sc.memory_stats(device).disk_bytes for device in DEVICES)
    ballast.clear()
    collect_garbage()
    left = {device: sc.memory_stats(device).allocated_bytes for device in DEVICES}
    assert not any(left.values()), left
