"""Random programs over cpu, two OpenCL devices and CUDA, checked against NumPy."""

import gc
import itertools
import os
from random import Random

import psutil
import pytest
from hypothesis import Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

import storage_core as sc
from tests.reliability.world import DEVICES, OPERATIONS, World
from tests.support.parts import need_device
from tests.support.processes import run_python

SOAK_OPERATIONS = int(os.environ.get("STORAGE_CORE_SOAK_OPERATIONS", "1000000"))
BURST = 250
MIB = 2**20


def allocated():
    return {device: sc.memory_stats(device).allocated_bytes for device in DEVICES}


@pytest.fixture(autouse=True)
def _leaves_nothing_allocated(_isolated):
    for device in DEVICES:
        need_device(device)
    before = allocated()
    yield
    gc.collect()
    assert allocated() == before
    sc.empty_cache()
    assert [sc.memory_stats(device).cached_bytes for device in DEVICES] == [0] * len(DEVICES)


class Machine(RuleBasedStateMachine):
    performed = 0

    def __init__(self):
        super().__init__()
        self.world = World()

    def teardown(self):
        Machine.performed += self.world.performed
        self.world.close()


class Steps(Machine):
    """Hypothesis makes every choice, so a failure shrinks to a short program."""

    @rule(name=st.sampled_from(OPERATIONS), random=st.randoms(use_true_random=False))
    def step(self, name, random):
        self.world.perform(name, random)


class Bursts(Machine):
    """Hypothesis draws only a seed for each run of operations, since its draws cost the most."""

    @rule(number=st.integers(0, 2**64))
    def burst(self, number):
        # Hypothesis repeats values on purpose, and repeated runs would test nothing new.
        random = Random(f"{number} {self.world.performed}")
        for _ in range(BURST):
            self.world.perform(random.choice(OPERATIONS), random)


def run_bursts(operations, seeds):
    goal = Machine.performed + operations
    options = settings(max_examples=2, stateful_step_count=20, phases=[Phase.generate])
    while Machine.performed < goal:
        run_state_machine_as_test(seed(next(seeds))(lambda: Bursts()), settings=options)


def footprint():
    """Return the resident bytes and the number of Python objects, with the caches empty."""
    gc.collect()
    sc.synchronize()
    sc.empty_cache()
    return psutil.Process().memory_info().rss, len(gc.get_objects())


def test_short_programs_agree_with_numpy():
    run_state_machine_as_test(Steps, settings=settings(max_examples=20, stateful_step_count=40))


def test_long_programs_agree_with_numpy():
    run_bursts(5000, itertools.count())


@pytest.mark.posix("fork and timers")
@pytest.mark.parametrize(
    "operations", [800, pytest.param(SOAK_OPERATIONS // 20, marks=pytest.mark.soak)]
)
def test_threads_finalizers_interrupts_and_forks_under_limits_agree_with_numpy(operations):
    run_python(f"from tests.reliability.turmoil import run; run({operations})", timeout=None)


@pytest.mark.soak
def test_a_million_operations_leave_memory_flat_and_nothing_allocated():
    seeds, footprints = itertools.count(), []
    goal = Machine.performed + SOAK_OPERATIONS
    while Machine.performed < goal:
        run_bursts(SOAK_OPERATIONS // 10, seeds)
        footprints.append(footprint())
        assert set(allocated().values()) == {0}
    print("resident MiB and objects:", [(rss // MIB, objects) for rss, objects in footprints])
    # At first the drivers fill caches of their own, and malloc keeps freed pages now and then.
    resident, objects = zip(*footprints[len(footprints) // 4 :], strict=True)
    middle = (len(resident) + 1) // 2
    assert min(resident[-middle:]) - min(resident[:middle]) < 32 * MIB
    # Hypothesis keeps a few objects from each run, and a pool one for each size class it has seen.
    assert objects[-1] - objects[0] < SOAK_OPERATIONS // 100
