"""The simulator is as strict as the other tests rely on it to be."""

import threading

import numpy as np
import pytest

from tests.support.cuda_simulator import Simulator, Violation
from tests.support.cuda_simulator.memory import FREED, NEW
from tests.support.cuda_simulator.schedule import MAX_PENDING

UP, DOWN, ACROSS = 1, 2, 3


@pytest.fixture
def sim():
    return Simulator()


def read(sim, address, stream=0):
    byte = np.zeros(1, np.uint8)
    sim.runtime.memcpyAsync(sim.memory.lend(memoryview(byte)), address, 1, DOWN, stream)
    sim.runtime.streamSynchronize(stream)
    return byte[0]


def mark(sim, stream):
    event = sim.runtime.eventCreateWithFlags(0)
    sim.runtime.eventRecord(event, stream)
    return event


def test_work_runs_only_for_a_stream_that_waits_for_it(sim):
    block, first, second = sim.runtime.malloc(8), sim.Stream.null, sim.Stream(non_blocking=True)
    sim.runtime.memsetAsync(block, 7, 8, first.ptr)
    assert read(sim, block, second.ptr) == NEW
    sim.runtime.streamWaitEvent(second.ptr, mark(sim, first.ptr))
    assert read(sim, block, second.ptr) == 7


def test_legacy_stream_is_ordered_with_blocking_streams_both_ways(sim):
    block = sim.runtime.malloc(8)
    sim.runtime.memsetAsync(block, 7, 8, sim.runtime.streamPerThread)
    assert read(sim, block) == 7
    sim.runtime.memsetAsync(block, 8, 8, 0)
    assert read(sim, block, sim.runtime.streamPerThread) == 8


def test_queries_let_work_end_unless_it_is_held_or_delayed(sim):
    with sim.hold():
        event = mark(sim, 0)
        assert all(sim.runtime.eventQuery(event) for _ in range(50))
    assert sim.runtime.eventQuery(event) == 0
    sim.delay()
    event = mark(sim, 0)
    assert all(sim.runtime.eventQuery(event) for _ in range(50))
    sim.runtime.eventSynchronize(event)
    assert sim.runtime.eventQuery(event) == 0


def test_waiting_for_held_work_blocks_until_its_release(sim):
    waiter = threading.Thread(target=sim.runtime.deviceSynchronize)
    with sim.hold():
        waiter.start()
        waiter.join(0.05)
        assert waiter.is_alive()
    waiter.join()


def test_pending_work_is_bounded(sim):
    block = sim.runtime.malloc(8)
    for _ in range(3 * MAX_PENDING):
        sim.runtime.memsetAsync(block, 1, 8, 0)
    assert len(sim.runtime.schedule.pending) == MAX_PENDING


def test_freed_pinned_memory_is_poisoned(sim):
    address = sim.runtime.hostAlloc(8, 1)
    data = sim.memory.blocks[address].data
    sim.runtime.freeHost(address)
    assert set(data) == {FREED}
    assert sim.live_allocations() == 0


MISUSES = [
    ("overlap", lambda r, a, h: r.memcpyAsync(a + 4, a, 8, ACROSS, 0)),
    ("out of range", lambda r, a, h: r.memsetAsync(a + 60, 0, 5, 0)),
    ("out of range", lambda r, a, h: r.memcpyAsync(h + 1, a, 64, DOWN, 0)),
    ("wrong kind", lambda r, a, h: r.memcpyAsync(a, h, 8, DOWN, 0)),
    ("wrong kind", lambda r, a, h: r.memcpyAsync(a, h, 8, ACROSS, 0)),
    ("wrong device", lambda r, a, h: (r.setDevice(1), r.memsetAsync(a, 0, 8, 0))),
    ("wrong device", lambda r, a, h: r.memcpyPeerAsync(a, 1, a + 8, 0, 8, 0)),
    ("wrong device", lambda r, a, h: (s := r.streamCreateWithFlags(1), r.setDevice(1), r.queue(s))),
    ("use after free", lambda r, a, h: (r.free(a), r.memsetAsync(a, 0, 8, 0))),
    ("use after free", lambda r, a, h: (r.freeHost(h), r.memcpyAsync(a, h, 8, UP, 0))),
    ("freed twice", lambda r, a, h: (r.free(a), r.free(a))),
    ("still uses it", lambda r, a, h: (r.memcpyAsync(a, h, 8, UP, 0), r.freeHost(h))),
]


@pytest.mark.parametrize(("complaint", "misuse"), MISUSES, ids=[name for name, _ in MISUSES])
def test_misuse_is_rejected(sim, complaint, misuse):
    with pytest.raises(Violation, match=complaint):
        misuse(sim.runtime, sim.runtime.malloc(64), sim.runtime.hostAlloc(64, 1))
    Violation.seen.clear()


@pytest.mark.parametrize(
    ("complaint", "target", "source"), [("misaligned", 34, 0), ("range", 52, 0), ("overlap", 4, 0)]
)
def test_kernel_misuse_is_rejected(sim, complaint, target, source):
    from storage_core_cuda.backend import CudaDevice
    from storage_core_gpu import plans
    from storage_core_gpu.runtime.launcher import text_of

    module, block = sim.Module(), np.uint64(sim.runtime.malloc(64))
    (launch,) = plans.convert(0, "float32", 0, "float16", 4, 256)
    module.load(text_of(launch.variant, CudaDevice).encode())
    plan = np.array([target, source]).tobytes() + launch.fields
    arguments = block, block, np.frombuffer(plan, f"V{len(plan)}")
    module.get_function("convert")((1,), (256,), arguments, stream=sim.Stream.null)
    with pytest.raises(Violation, match=complaint):
        sim.Stream.null.synchronize()
    Violation.seen.clear()


def test_pooled_memory_exists_for_other_streams_only_once_its_own_has_run(sim):
    own = sim.Stream(non_blocking=True)
    block = sim.runtime.mallocAsync(8, own.ptr)
    with pytest.raises(Violation, match="before its allocation"):
        sim.runtime.memsetAsync(block, 7, 8, 0)
    Violation.seen.clear()
    own.synchronize()
    assert read(sim, block) == NEW


def test_choosing_a_device_or_any_work_makes_its_context(sim):
    assert (sim.runtime.getDevice(), sim.driver.ctxGetCurrent(), sim.runtime.contexts) == (
        0,
        0,
        set(),
    )
    sim.runtime.malloc(8)
    assert sim.runtime.contexts == {0}
    sim.runtime.setDevice(1)
    sim.driver.ctxSetCurrent(0)
    assert (sim.runtime.getDevice(), sim.runtime.contexts) == (1, {0, 1})
