"""After a fork the child has fresh locks, threads and pools: cpu works, and open devices raise."""

import os
import textwrap

import pytest

from tests.support.parts import need_device
from tests.support.plugins import write_distribution
from tests.support.processes import run_python

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")

PRELUDE = """
import gc, os, pickle, signal, sys, threading
import numpy as np
import storage_core as sc
from tests.ipc.forking import *
from tests.support import cuda_simulator

cuda_simulator.install_unless_on_gpu()
"""


def run(program, **options):
    result = run_python(PRELUDE + textwrap.dedent(program), **options)
    # Python prints and ignores what a fork handler or a finalizer raises.
    assert "Traceback" not in result.stderr, result.stderr


@pytest.fixture
def run_with_fake(tmp_path):
    """Give a `run` whose programs have the kind `fake`, with the class `Fake` that they define."""
    write_distribution(tmp_path, "fake", "[storage_core.backends]\nfake = __main__:Fake\n")
    return lambda program: run(program, path=[tmp_path])


def test_a_threaded_copy_works_in_child_and_grandchild_and_opencl_raises():
    need_device("opencl:0")
    run("""
        large = sc.full(2**23, 1)
        large.clone()
        resident = large[:4].to("opencl:0")

        def work():
            assert (large.clone().numpy() == 1).all()
            assert_refused(resident.tolist, lambda: sc.zeros(1, device="opencl:0"))

        in_child(lambda: (work(), in_child(work)))
        assert resident.tolist() == large.clone()[:4].tolist() == [1] * 4
    """)


@pytest.mark.parametrize("name", ["opencl:0", "cuda:0", "wgpu:0"])
def test_every_use_of_an_inherited_device_raises_and_the_child_exits_cleanly(name):
    run(f"""
        device = {need_device(name)!r}
        resident, host = sc.full(2**20, 2, device=device), sc.zeros(2**20)
        grid, stream = sc.Tensor(resident, (1024, 1024)), sc.stream(device)
        pinned = host.pin(device)
        with stream:
            pinned.copy_from(resident, non_blocking=True)
            resident.clone()

        child = os.fork()
        if not child:
            signal.alarm(30)
            assert_refused(
                resident.tolist, resident.clone, resident.cpu, grid.T.contiguous,
                lambda: resident.fill(0),
                lambda: resident.to(dtype="float16"),
                lambda: resident.copy_from(host),
                lambda: resident.copy_from(host, non_blocking=True),
                lambda: host.copy_from(resident),
                lambda: resident.native(write=False).__enter__(),
                lambda: pickle.dumps(resident),
                lambda: sc.to_shared(resident),
                lambda: host.to(device),
                lambda: host.pin(device),
                lambda: sc.stream(device),
                lambda: sc.runtime(device),
                lambda: sc.synchronize(device),
                lambda: sc.memory_stats(device),
                lambda: sc.empty_cache(device),
                stream.synchronize,
            )
            if pinned.is_pinned:
                assert_refused(pinned.tolist, pinned.numpy, pinned.clone, lambda: pinned.fill(0))
            assert (len(resident[1:]), str(grid.T.device)) == (2**20 - 1, device)
            del resident, grid, stream, pinned
            gc.collect()
            use_cpu()
            # Mesa's own exit handler joins threads that the child lacks, whoever loaded it.
            (os._exit if device == "wgpu:0" else sys.exit)(0)

        assert os.waitpid(child, 0)[1] == 0
        assert pinned[-1:].tolist() == resident[-1:].tolist() == [2]
    """)


def test_a_child_exits_although_a_copy_was_pending_at_the_fork():
    need_device("opencl:0")
    run("""
        import pyopencl as cl

        resident, stream = sc.full(64, 2, device="opencl:0"), sc.stream("opencl:0")
        pinned, gate = sc.zeros(64, pinned_for="opencl:0"), cl.UserEvent(sc.runtime("opencl:0"))
        cl.enqueue_barrier(stream.native, wait_for=[gate])
        with stream:
            pinned.copy_from(resident, non_blocking=True)

        child = os.fork()
        if not child:
            signal.alarm(20)
            del resident, stream, pinned
            gc.collect()
            use_cpu()
            sys.exit()

        status = os.waitpid(child, 0)[1]
        gate.set_status(cl.command_execution_status.COMPLETE)
        assert (status, set(pinned.tolist())) == (0, {2})
    """)


def test_a_device_that_the_parent_never_opened_works_in_the_child():
    need_device("opencl:0")
    run("""
        source = sc.full(4, 6)

        @in_child
        def _():
            assert source.to("opencl:0").tolist() == [6] * 4
    """)


def test_the_child_has_its_own_copy_of_memory_and_an_empty_cache():
    run("""
        kept, planned = sc.full(1024, 1), sc.empty(1024, device="meta")
        sc.zeros(2048)
        sc.set_limit("cpu", "1MiB")

        @in_child
        def _():
            stats = sc.memory_stats("cpu")
            assert (stats.allocated_bytes, stats.cached_bytes) == (4096, 0)
            kept.fill(2)
            planned.clone()
            use_cpu()

        assert set(kept.tolist()) == {1}
        assert sc.memory_stats("cpu").cached_bytes == 8192
    """)


def test_only_the_forking_threads_guards_are_held_in_the_child():
    run("""
        theirs, mine = sc.zeros(4), sc.zeros(4)
        holding, done = threading.Event(), threading.Event()

        def hold():
            with theirs.writing():
                holding.set()
                done.wait()

        with mine.reading():
            threading.Thread(target=hold, daemon=True).start()
            threading.Thread(target=mine.fill, args=(1,), daemon=True).start()
            holding.wait()
            child = os.fork()
            if not child:
                signal.alarm(20)
                theirs.fill(5)
                try:
                    mine.fill(5)
                    os._exit(1)
                except sc.BorrowError:
                    pass
        if not child:
            mine.fill(5)
            os._exit(0 if mine.tolist() == theirs.tolist() == [5] * 4 else 1)
        done.set()
        assert os.waitpid(child, 0)[1] == 0
    """)


def test_cpu_works_wherever_another_thread_was_at_the_fork():
    program = """
        kept = sc.zeros(64)
        sc.set_limit("cpu", "1MiB")
        use_cpu()
        sc.to_shared(kept)

        def work():
            for _ in range(2):
                blocks = [sc.empty(n) for n in (300, 300, 5000)]
                del blocks
                sc.memory_stats("cpu")
            kept.fill(1)
            kept.numpy()
            sc.empty_cache()
            sc.to_shared(kept)

        def check():
            sys.unraisablehook = lambda _: os._exit(1)
            use_cpu(300)
            kept.fill(2)
            assert sc.to_shared(kept)[:1].tolist() == [2]

        assert fork_at_every_line(work, check) > 100
    """
    run(program, timeout=280)  # Hundreds of forks are slow on a busy machine. Each has an alarm.


def test_a_fork_during_threaded_copies_leaves_the_child_able_to_copy():
    run("""
        source, target = sc.full(2**21, 1), sc.zeros(2**21)

        def churn():
            while True:
                target.copy_from(source.clone())

        threading.Thread(target=churn, daemon=True).start()
        for _ in range(10):
            in_child(lambda: (target.copy_from(source), use_cpu(2**20)))
    """)


def test_host_blocks_that_await_an_inherited_device_do_not_break_cpu(run_with_fake):
    run_with_fake("""
        from storage_core.backend import Pinning
        from tests.testing import right

        class Fake(right.QueuedBackend):
            def capability(self, index, protocol):
                return None if protocol is Pinning else super().capability(index, protocol)

        # With no pinning, this upload is left pending on a block of the cpu pool.
        resident = sc.full(1000, 4).to("fake", non_blocking=True)
        in_child(use_cpu)
        assert set(resident.tolist()) == {4}
    """)


def test_a_device_that_another_thread_is_opening_counts_as_inherited(run_with_fake):
    run_with_fake("""
        from tests.testing import right

        parent, opening, finish = os.getpid(), threading.Event(), threading.Event()

        class Fake(right.Backend):
            def devices(self):
                assert os.getpid() == parent, "a real driver would hang here"
                opening.set()
                finish.wait()
                return super().devices()

        threading.Thread(target=sc.zeros, args=(1, "int8", "fake"), daemon=True).start()
        opening.wait()
        in_child(lambda: assert_refused(lambda: sc.zeros(1, device="fake")))
        finish.set()
    """)


def test_the_child_never_finalizes_a_drivers_objects(run_with_fake):
    run_with_fake("""
        from tests.testing import right

        class Watched:  # At exit it may be finalized after the globals and builtins have gone.
            def __del__(self, parent=os.getpid(), getpid=os.getpid, write=os.write, end=os._exit):
                if getpid() != parent:
                    write(2, self.__class__.__name__.encode())
                    end(1)

        class Handle(Watched, right.Handle): ...
        class Event(Watched, right.Event): ...
        class Stream(Watched, right.Stream): ...
        class Adopted(Watched, right.Handle): ...

        class Fake(right.QueuedBackend):
            handle, event, stream = Handle, Event, Stream

        right.Capabilities.adopt = lambda _, buffer, nbytes: Adopted(buffer)
        right.Streams.create = lambda self: self._new_stream()  # The backend keeps none alive.

        resident, stream = sc.zeros(4, device="fake"), sc.stream("fake")
        adopted = sc.from_native(np.zeros(4, "uint8"), 4, "uint8", "fake")
        event = sc.current_stream("fake").record()
        event.synchronize()
        sc.zeros(4, device="fake")

        # Python drops the other threads' locals before any fork handler runs in the child.
        local, ready = threading.local(), threading.Event()
        def hold():
            local.stream = sc.stream("fake")
            ready.set()
            threading.Event().wait()
        threading.Thread(target=hold, daemon=True).start()
        ready.wait()

        if not (child := os.fork()):
            signal.alarm(20)
            del resident, stream, adopted, event
            gc.collect()
            use_cpu()
            sys.exit(sc.backends()["fake"].available)
        assert os.waitpid(child, 0)[1] == 0
    """)


def test_a_fork_waits_for_a_plugin_that_another_thread_is_importing(tmp_path):
    write_distribution(tmp_path, "slow", "[storage_core.backends]\ncpu = slow_plugin:Backend\n")
    (tmp_path / "slow_plugin.py").write_text(
        "import time, __main__\n"
        "__main__.importing.set()\n"
        "time.sleep(0.5)\n"
        "from storage_core._device.plain import PlainBackend as Backend\n"
    )
    run(
        """
        from storage_core._device import plugins
        plugins.choose = lambda kind, claims: claims[kind][0]
        importing = threading.Event()
        threading.Thread(target=sc.zeros, args=[1]).start()
        importing.wait()
        if (child := os.fork()) == 0:
            signal.alarm(20)
            os._exit(sc.zeros(2).tolist() != [0, 0])
        assert os.waitpid(child, 0)[1] == 0
        """,
        path=[tmp_path],
    )


def test_a_workers_results_share_one_arena():
    run(
        """
        import multiprocessing
        def make(value):
            return sc.to_shared(sc.full(4, value))
        with multiprocessing.get_context("fork").Pool(1) as pool:
            results = [pool.apply(make, [value]) for value in range(100)]
            assert len(os.listdir("/proc/self/fd")) < 40
        assert [result.tolist()[0] for result in results] == list(range(100))
        """
    )
