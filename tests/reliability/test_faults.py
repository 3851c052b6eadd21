"""Each call to a backend fails in turn, or is interrupted, and the library carries on."""

import itertools

import numpy as np
import pytest

import storage_core as sc
from storage_core import backend
from storage_core._copy import staging
from storage_core._copy.staging import CHUNK_BYTES
from storage_core._memory.garbage import collect_garbage
from storage_core._placement.devices import get_context
from tests.memory.holders import require_unguarded
from tests.support.spy import EVERYTHING, Spy

DATA = np.arange(1, 65, dtype="float32")
LARGE = np.resize(DATA, CHUNK_BYTES // 4 + 64)
PROFILES = {"bare": (), "queued": (backend.Streams,), "complete": EVERYTHING}
FAULTS = {
    "error": (OSError, sc.BackendError, False),
    "late error": (OSError, sc.BackendError, True),
    "no memory": (MemoryError, sc.OutOfMemoryError, False),
    "interrupt": (KeyboardInterrupt, KeyboardInterrupt, False),
    "late interrupt": (KeyboardInterrupt, KeyboardInterrupt, True),
}


class Scene:
    """Storages that hold DATA or zeros, with work pending on another stream and a full cache."""

    def __init__(self, spy, large_on):
        self.first, self.second = spy.first, spy.second
        self.host = sc.asstorage(DATA, copy=True)
        self.pinned = self.host.pin(spy.first)
        self.large = large_on and sc.asstorage(LARGE, device=large_on)
        with sc.stream(spy.first):
            self.source = self.host.to(spy.first).clone()
            self.target = sc.zeros(64, device=spy.first)
            sc.zeros(64, device=spy.first)

    def storages(self):
        return self.host, self.pinned, self.source, self.target


def copied(target, source, **options):
    target.copy_from(source, **options)
    return target


def filled(scene):
    scene.target.fill(5)
    return scene.target


def shifted(scene):
    scene.target.copy_from(scene.source)
    return copied(scene.target[1:], scene.target[:-1])


def through_a_kernel(scene):
    with scene.target.native(write=True), scene.source.native(write=False):
        return copied(scene.target, scene.source)


def on_a_new_stream(scene):
    with sc.stream(scene.first) as stream:
        scene.target.copy_from(scene.source)
    stream.synchronize()
    return scene.target


def after(tidy):
    return lambda scene: tidy(scene.first) or scene.source


# What to do, and what its result must hold.
JOBS = {
    "zeros": (lambda s: sc.zeros(999, device=s.first), np.zeros(999, "float32")),
    "fill": (filled, np.full(64, 5, "float32")),
    "clone": (lambda s: s.source.clone(), DATA),
    "overlap": (shifted, DATA[:-1]),
    "upload": (lambda s: copied(s.target, DATA), DATA),
    "staged upload": (lambda s: sc.asstorage(DATA, device=s.first, pinned=True), DATA),
    "pinned upload": (lambda s: copied(s.target, s.pinned, non_blocking=True), DATA),
    "download": (lambda s: s.source.cpu(), DATA),
    "pinned download": (lambda s: copied(s.pinned, s.source, non_blocking=True), DATA),
    "pin": (lambda s: s.source.pin(s.second), DATA),
    "sibling": (lambda s: s.source.to(s.second), DATA),
    "convert": (lambda s: s.source.to(dtype="int8"), DATA.astype("int8")),
    "convert upload": (lambda s: s.host.to(s.first, "int8"), DATA.astype("int8")),
    "convert download": (lambda s: s.source.to("cpu", "int8"), DATA.astype("int8")),
    "convert sibling": (lambda s: s.source.to(s.second, "int8"), DATA.astype("int8")),
    "gather": (lambda s: sc.astensor(s.source)[::-2].to(s.second), DATA[::-2]),
    "native": (through_a_kernel, DATA),
    "stream": (on_a_new_stream, DATA),
    "synchronize": (after(sc.synchronize), DATA),
    "empty_cache": (after(sc.empty_cache), DATA),
}


def allocated(spy):
    return [sc.memory_stats(device).allocated_bytes for device in (spy.first, spy.second, "cpu")]


def require_balanced(spy):
    stats = [sc.memory_stats(device) for device in (spy.first, spy.second)]
    assert sum(s.reserved_bytes + s.pinned_bytes for s in stats) == sum(spy.live.values())
    for device in (spy.first, spy.second):
        budget = staging._budgets.get(get_context(device), staging._Budget())
        assert budget.nbytes == sum(use.size for use in budget.uses)
        assert not [use for use in budget.uses if use.turn.allocation.guards]


def survives(spy, job, expected, fault, nth, large_on):
    """Fail the `nth` call of a job, check all that is left, and say whether it had so many."""
    raised, seen, late = FAULTS[fault]
    scene, failure, held = Scene(spy, large_on), raised("injected"), None
    before = allocated(spy)
    with spy.failing(failure, nth=nth, late=late) as injection:
        try:
            result = job(scene)
        except seen as error:
            held = error
    where = f"call {nth}, {injection.hit}"
    if held is None:
        assert injection.hit is None or raised is MemoryError, f"{where} was papered over"
    else:
        assert failure in (held, held.__cause__), where
        leaked = [now - then for now, then in zip(allocated(spy), before, strict=True)]
        assert leaked == [0, 0, 0], where
        require_unguarded(*scene.storages())
        require_balanced(spy)
        result = job(scene)
    assert result.tobytes() == expected.tobytes(), where
    assert scene.source.tobytes() == scene.host.tobytes() == DATA.tobytes(), where
    require_balanced(spy)
    return injection.hit is not None


def fail_each_call(spy, job, expected, fault, large_on=None):
    for nth in itertools.count(1):
        was_hit = survives(spy, job, expected, fault, nth, large_on)
        collect_garbage()
        sc.empty_cache(spy.first)
        sc.empty_cache(spy.second)
        assert not spy.live, f"call {nth}"
        if not was_hit:
            return


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.parametrize("profile", PROFILES)
def test_a_fault_in_any_call_leaves_all_in_order(install_backend, profile, name):
    spy = Spy(install_backend, *PROFILES[profile])
    for fault in FAULTS:
        fail_each_call(spy, *JOBS[name], fault)


@pytest.mark.parametrize(
    ("origin", "to"), [("cpu", "ours"), ("ours", "cpu"), ("other", "ours"), ("ours", "other")]
)
def test_an_interrupt_between_chunks_leaves_all_in_order(install_backend, origin, to):
    spy = Spy(install_backend, backend.Streams, backend.Pinning, stage_from=2**20)
    devices = {"cpu": "cpu", "ours": spy.first, "other": Spy(install_backend).first}
    fail_each_call(spy, lambda s: s.large.to(devices[to]), LARGE, "late interrupt", devices[origin])
    sc.empty_cache(devices["other"])


def test_work_that_failed_on_its_stream_is_never_read_as_a_result(install_backend):
    spy = Spy(install_backend, *EVERYTHING)
    target = sc.zeros(64, pinned_for=spy.first)
    target.copy_from(sc.asstorage(DATA, device=spy.first), non_blocking=True)
    for read in (target.numpy, target.tolist, target.clone):
        with spy.failing(OSError("lost"), only="event.synchronize"), pytest.raises(sc.BackendError):
            read()
    target.fill(1)
    assert target.tolist() == [1] * 64


def test_a_stream_that_once_failed_reuses_its_busy_blocks_again(install_backend):
    spy = Spy(install_backend, *EVERYTHING)
    lost = sc.zeros(256, "uint8", spy.first)
    with spy.failing(OSError("lost"), only="stream.synchronize"), pytest.raises(sc.BackendError):
        sc.current_stream(spy.first).synchronize()
    for _ in range(3):
        sc.zeros(lost.nbytes, "uint8", spy.first)
    assert spy.calls.count("allocate") == 2
    assert "stream.record" not in spy.calls


@pytest.mark.parametrize("failed_work", ["its own", "earlier"])
def test_a_failure_does_not_pass_to_the_next_owner_of_a_block(install_backend, failed_work):
    spy = Spy(install_backend, *EVERYTHING)
    stream, lost = sc.current_stream(spy.first), sc.zeros(256, "uint8", spy.first)
    event = stream.record()
    if failed_work == "earlier":
        lost.fill(1)
    with spy.failing(OSError("lost"), only="event.synchronize"), pytest.raises(sc.BackendError):
        event.synchronize()
    del lost
    collect_garbage()
    storage = sc.empty(256, "uint8", spy.first)
    assert spy.calls.count("allocate") == 1
    assert storage._view.allocation.block.pending is None


def test_another_streams_failure_does_not_free_a_block_under_its_copy(install_backend):
    spy = Spy(install_backend, *EVERYTHING)
    target, source = sc.empty(64, "uint8", spy.first), sc.zeros(1, "uint8", spy.first)
    failing, healthy = sc.stream(spy.first), sc.stream(spy.first)
    sc.synchronize(spy.first)
    with failing:
        for index in range(16):
            target[index : index + 1].fill(1)
    with healthy, spy.failing(OSError("lost"), only="event.done") as fault:
        target[32:33].copy_from(source)
    assert fault.hit
    del source, fault
    collect_garbage()  # The frames of the error hold the source too, in a cycle.
    sc.empty_cache(spy.first)
    assert len(spy.live) == 1
    assert not healthy.native.queue, "its block was freed with the copy still queued"
    assert target[32:33].tolist() == [0]


def test_a_driver_may_run_out_of_memory_while_the_pool_polls_it(install_backend):
    spy = Spy(install_backend, *EVERYTHING)
    storages = [sc.zeros(256, device=spy.first) for _ in range(3)]
    del storages
    with spy.failing(MemoryError("no event"), only="stream.record") as fault:
        sc.reset_peak(spy.first)
    assert fault.hit
    require_balanced(spy)
