"""The threads and staging memory of `load` respect the environment and survive a fork."""

import os

import pytest

import storage_core as sc
from tests.support.processes import run_python


@pytest.mark.parametrize("threads", [1, 2])
def test_load_uses_no_more_threads_than_the_environment_allows(tmp_path, threads):
    path = tmp_path / "model.safetensors"
    sc.save(path, {name: sc.astensor(sc.full(2**21, 3)) for name in "abcd"})
    program = f"""
        import os, threading
        import storage_core as sc

        os.sched_getaffinity = lambda process: set(range(8))
        for dtype in (None, "float16"):
            workers = {{threading.get_native_id()}}
            threading.setprofile(lambda *event: workers.add(threading.get_native_id()))
            assert sc.load({str(path)!r}, dtype=dtype)["d"][-1:].numpy().tolist() == [3]
            assert len(workers) <= {threads}, f"{{len(workers)}} threads"
    """
    run_python(program, env={"STORAGE_CORE_NUM_THREADS": str(threads)})


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_forked_during_converting_loads_can_convert_too(tmp_path):
    path = tmp_path / "model.safetensors"
    sc.save(path, {"weight": sc.astensor(sc.full(2**18, 3))})
    run_python(f"""
        import os, signal, threading
        import storage_core as sc
        from tests.ipc.forking import in_child

        def load():
            weight = sc.load({str(path)!r}, dtype="float16")["weight"]
            assert (weight.dtype, weight.numpy().min(), weight.numpy().max()) == ("float16", 3, 3)

        load()
        parent, preadv = os.getpid(), os.preadv
        reading, forked = threading.Semaphore(0), threading.Event()

        def slow_disk(descriptor, buffers, *arguments):
            if os.getpid() == parent and sum(memoryview(b).nbytes for b in buffers) >= 2**16:
                reading.release()
                forked.wait()
            return preadv(descriptor, buffers, *arguments)

        # More loads than there are staging slots, so that the child inherits none that is free.
        os.preadv = slow_disk
        loads = [threading.Thread(target=load, daemon=True) for _ in range(16)]
        for thread in loads:
            thread.start()
        assert reading.acquire(timeout=30), "no load read its data with os.preadv"
        while reading.acquire(timeout=0.3):
            pass

        @in_child
        def _():
            signal.alarm(5)
            load()

        forked.set()
        for thread in loads:
            thread.join()
    """)
