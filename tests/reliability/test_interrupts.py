"""Ctrl-C while the main thread waits for a guard or a device, and at any other moment."""

import itertools
import signal
import sys
import threading

import numpy as np
import pytest

import storage_core as sc
from tests.memory.holders import (
    PATIENCE_SECONDS,
    held_elsewhere,
    require_unguarded,
    start,
    wait_until,
    waiters,
)
from tests.support.interrupts import interrupt_at
from tests.support.parts import need_device
from tests.support.processes import run_python
from tests.support.spy import EVERYTHING, Spy


@pytest.fixture(autouse=True)
def _default_handler():
    """A process started in the background ignores SIGINT."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def interrupt_the_wait():
    wait_until(waiters)
    if sys.platform == "win32":
        signal.raise_signal(signal.SIGINT)  # As with a real Ctrl-C there, no wait is cut short.
    else:
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


@pytest.mark.parametrize(
    "call",
    [
        lambda busy, free: busy.fill(1),
        lambda busy, free: busy.clone(),
        lambda busy, free: busy.to(dtype="int8"),
        lambda busy, free: busy.tobytes(),
        lambda busy, free: busy.copy_from(free),
        lambda busy, free: free.copy_from(busy),
        lambda busy, free: busy.reading().__enter__(),
        lambda busy, free: busy.writing(timeout=PATIENCE_SECONDS).__enter__(),
        lambda busy, free: busy.native(write=True).__enter__(),
    ],
)
def test_an_interrupted_wait_for_a_guard_leaves_nothing_behind(call):
    busy, free = sc.full(999, 2), sc.full(999, 3)
    before = sc.memory_stats("cpu").allocated_bytes
    with held_elsewhere(busy.writing()):
        start(interrupt_the_wait)
        with pytest.raises(KeyboardInterrupt) as held:
            call(busy, free)
        assert waiters() == 0
        require_unguarded(free)
        # The holder's guard must have survived.
        with pytest.raises(sc.BorrowError):
            require_unguarded(busy)
    require_unguarded(busy)
    assert sc.memory_stats("cpu").allocated_bytes <= before, held
    assert (set(busy.tolist()), set(free.tolist())) == ({2}, {3})


def spy_that_calls(install_backend, call):
    """A copy is followed by an event only on a device that has had a second stream."""
    spy = Spy(install_backend, *EVERYTHING)
    if call != "stream.synchronize":
        sc.stream(spy.first)
    return spy


@pytest.mark.parametrize("call", ["event.synchronize", "stream.synchronize"])
def test_an_interrupted_download_does_not_land_in_a_later_storage(install_backend, call):
    spy = spy_that_calls(install_backend, call)
    source = sc.full(4321, 1, device=spy.first)
    with spy.failing(KeyboardInterrupt, only=call), pytest.raises(KeyboardInterrupt):
        source.cpu()
    later = [sc.zeros(4321) for _ in range(4)]
    sc.synchronize(spy.first)
    assert not any(storage.numpy().any() for storage in later)


@pytest.mark.parametrize(
    "call", ["read", "stream.record", "event.synchronize", "stream.synchronize"]
)
@pytest.mark.parametrize("pinned", [False, True], ids=["imported", "exported"])
def test_an_interrupted_download_does_not_land_in_an_array_later(install_backend, pinned, call):
    spy = spy_that_calls(install_backend, call)
    source = sc.full(8, 1, device=spy.first)
    target = sc.zeros(8, pinned_for=spy.first) if pinned else sc.asstorage(np.zeros(8, "float32"))
    array = target.numpy()
    interrupt = spy.failing(KeyboardInterrupt, only=call, late=call == "read")
    with interrupt, pytest.raises(KeyboardInterrupt):
        target.copy_from(source, non_blocking=True)
    array[:] = 7
    sc.synchronize(spy.first)
    assert array.tolist() == [7] * 8


@pytest.mark.parametrize("call", ["sc.prefetch(lazy)", "sc.save(path, lazy, background=True)"])
def test_an_interrupt_as_a_thread_starts_does_not_hang_the_exit(tmp_path, call):
    program = f"""
        import contextlib, sys, threading, time
        import storage_core as sc

        def interrupt(frame, event, argument):
            is_locked = event == "return" and frame.f_code is threading.Condition.__enter__.__code__
            if is_locked and frame.f_back.f_code is threading.Event.wait.__code__:
                raise KeyboardInterrupt

        sc.save(path := {str(tmp_path / "a.safetensors")!r}, {{"w": [1]}})
        lazy = sc.load(path, lazy=True)
        sys.setswitchinterval(1)
        sys.setprofile(interrupt)
        with contextlib.suppress(KeyboardInterrupt):
            {call}
        sys.setprofile(None)
        time.sleep(0.2)
    """
    run_python(program, timeout=30)


def test_an_interrupt_as_a_copy_is_handed_to_a_thread_does_not_hang_the_next():
    need_device("opencl:1")
    program = """
        import contextlib, faulthandler, gc, itertools, sys, traceback
        import storage_core as sc
        from tests.backends.opencl.gates import Gate

        def interrupt(frame, event, argument):
            modules = [caller.f_globals["__name__"] for caller, _ in traceback.walk_stack(frame)]
            is_place = event in ("call", "c_return") and "storage_core_opencl.relay" in modules
            if is_place and next(places) == nth:
                raise KeyboardInterrupt

        faulthandler.dump_traceback_later(30, exit=True)
        gc.disable()
        source = sc.full(8, 2, device="opencl:0")
        for nth in itertools.count():
            places, gate = itertools.count(), Gate(sc.current_stream("opencl:0").native)
            source.fill(nth)
            sys.setprofile(interrupt)
            with contextlib.suppress(KeyboardInterrupt):
                source.to("opencl:1", non_blocking=True)
            sys.setprofile(None)
            copy = source.to("opencl:1", non_blocking=True)
            gate.open()
            assert copy.tolist() == [nth] * 8
            source._view.allocation.block.handle.device.claims.clear()  # Or the rest are staged.
            if next(places) <= nth:
                break
        assert nth > 3
    """
    run_python(program)


@pytest.mark.pure_python
# Python drops an interrupt that lands in a finalizer, with a warning.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    "job",
    [
        sc.Storage.copy_from,
        lambda target, source: target.fill(2),
        lambda target, source: target.copy_from(source.clone()),
        lambda target, source: target.copy_from(source.to_numpy(), non_blocking=True),
    ],
    ids=["copy", "fill", "clone", "through the host"],
)
def test_an_interrupt_at_any_moment_leaves_no_guard_and_the_next_call_works(install_backend, job):
    device = Spy(install_backend, *EVERYTHING).first
    for nth in itertools.count(1):
        target, source = sc.zeros(8, device=device), sc.full(8, 2, device=device)
        place = interrupt_at(nth, job, target, source)
        if place is None:
            break
        try:
            require_unguarded(target, source)
        except sc.BorrowError:
            pytest.fail(f"a guard is still held after an interrupt at the {place}")
        job(target, source)
        assert target.tolist() == source.tolist() == [2] * 8, place
    assert nth > 15


@pytest.mark.pure_python
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupt_in_the_pool_never_makes_a_later_allocation_hang(install_backend):
    for nth in itertools.count(1):
        device = Spy(install_backend).first
        sc.empty(256, device=device)
        if interrupt_at(nth, sc.empty, 256, "float32", device) is None:
            break
        sc.set_limit(device, 4096)
        refusal = start(lambda device=device: sc.empty(2048, device=device))
        assert isinstance(refusal.exception(PATIENCE_SECONDS), sc.OutOfMemoryError)
    assert nth > 10


@pytest.mark.pure_python
@pytest.mark.parametrize("cached", [0, 1, 3])
def test_an_interrupt_at_any_moment_leaves_no_block_allocated(install_backend, monkeypatch, cached):
    def allocate_and_drop():
        for _ in range(2):
            sc.empty(256, device=device)

    # pytest would keep an interrupt that lands in a finalizer, and so the frames with the block.
    monkeypatch.setattr(sys, "unraisablehook", lambda failure: None)
    device = Spy(install_backend).first
    for nth in range(1, 1000):
        sc.empty_cache(device)
        storages = [sc.empty(256, device=device) for _ in range(cached)]
        storages.clear()
        if (place := interrupt_at(nth, allocate_and_drop)) is None:
            break
        assert sc.memory_stats(device).allocated_bytes == 0, place
    assert nth > 30
    assert place is None
