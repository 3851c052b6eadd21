"""A save in the background holds the values of its call, lands in order, and is never lost."""

import re
import threading
import time
from concurrent.futures import Future

import numpy as np
import pytest

import storage_core as sc
from tests.checkpoint.samples import MIB, contents, leaks_nothing, noise
from tests.support.parts import need_module
from tests.support.processes import run_python


@pytest.fixture
def gate():
    """Give an event, and make sure that no save waits for it after the test."""
    event = threading.Event()
    yield event
    event.set()


@pytest.fixture
def _no_limit_after():
    yield
    sc.set_limit("cpu", None)


def test_later_writes_do_not_reach_the_file(device, path, gate):
    array, theirs = noise((3, MIB), "int32"), need_module("torch").ones(5)
    ours = sc.astensor(array, device=device).clone()
    state = {"T": ours.T, "torch": theirs, "log": [{"loss": 1.0}]}
    before = sc.memory_stats("cpu").allocated_bytes
    future = sc.save(path, state, background=True, progress=lambda *_: gate.wait())
    ours.fill(0)
    theirs.untyped_storage().resize_(0)  # As FSDP does.
    state["log"].clear()
    assert isinstance(future, Future)
    assert (future.done(), future.cancel(), path.exists()) == (False, False, False)
    gate.set()
    assert future.result() is None
    assert sc.memory_stats("cpu").allocated_bytes <= before
    assert contents(sc.load(path)) == contents({"T": array.T, "torch": np.ones(5, "f4")})
    assert sc.load(path, nested=True)["log"] == [{"loss": 1.0}]


@pytest.mark.parametrize("has_begun", [False, True])
def test_an_interrupted_call_never_overwrites_a_later_save(path, monkeypatch, has_begun):
    threads, writing = [], threading.Event()

    def interrupted(thread):
        threads.append(thread)
        if has_begun:
            thread.start()
            writing.wait()
        raise KeyboardInterrupt

    def linger(*_):
        writing.set()
        time.sleep(0.1)

    monkeypatch.setattr("storage_core._checkpoint.running.start_thread", interrupted)
    with pytest.raises(KeyboardInterrupt):
        sc.save(path, {"w": [1]}, background=True, progress=linger)
    sc.save(path, {"w": [2]})
    if not has_begun:
        threads[0].start()
    threads[0].join()
    assert sc.load(path)["w"].tolist() == [2]


def test_saves_to_one_path_land_in_the_order_of_their_calls(path, gate, monkeypatch):
    monkeypatch.chdir(path.parent)
    first = sc.save(path.name, {"step": 1}, background=True, progress=lambda *_: gate.wait())
    monkeypatch.chdir("..")
    second = sc.save(path.parent, {"step": 2}, max_shard_size=99, background=True)
    sc.save(path.with_name("other.safetensors"), {}, background=True).result()
    assert not second.done()
    threading.Timer(0.05, gate.set).start()
    sc.save(path, {"step": 3})
    assert (first.result(), second.result(), sc.load(path, nested=True)) == (
        None,
        None,
        {"step": 3},
    )


def test_the_future_carries_the_error_and_frees_the_snapshot(tmp_path, caplog):
    with leaks_nothing():
        future = sc.save(tmp_path / "absent" / "file", {"w": np.ones(99)}, background=True)
        assert isinstance(future.exception(), FileNotFoundError)
    del future
    assert not caplog.records


def test_a_save_inside_another_to_its_path_is_refused(path):
    def again(*_):
        sc.save(path, {})

    with pytest.raises(sc.InvalidArgumentError, match="inside another"):
        sc.save(path, {}, background=True, progress=again).result()


@pytest.mark.usefixtures("_no_limit_after")
def test_a_snapshot_waits_for_the_room_of_an_earlier_one_or_is_refused(path, gate):
    sc.set_limit("cpu", sc.memory_stats("cpu").allocated_bytes + 3 * MIB)
    with leaks_nothing(), pytest.raises(sc.OutOfMemoryError):
        sc.save(path, {"w": np.ones(4 * MIB, "u1")}, background=True)
    sc.save(path, {"w": np.ones(2 * MIB, "u1")}, background=True, progress=lambda *_: gate.wait())
    threading.Timer(0.05, gate.set).start()
    sc.save(path, {"w": np.full(2 * MIB, 2, "u1")}, background=True).result()
    assert sc.load(path)["w"].numpy().min() == 2


@pytest.mark.usefixtures("_no_limit_after")
@pytest.mark.parametrize("background", [False, True])
@pytest.mark.posix("to replace a file that is open")
def test_more_than_the_limit_is_saved_and_lazy_tensors_stay_away(tmp_path, path, background):
    arrays = {"w": noise((3 * MIB,), "int32"), "v": noise((5,), "uint8")}
    sc.save(path, arrays)
    lazy = sc.load(path, lazy=True)
    limit = sc.memory_stats("cpu").allocated_bytes + 4 * MIB
    sc.set_limit("cpu", limit, spill=True, spill_dir=tmp_path)
    if future := sc.save(path, lazy, background=background):
        future.result()
    assert all(tensor.is_spilled for tensor in lazy.values())
    sc.set_limit("cpu", None)
    assert contents(sc.load(path)) == contents(arrays)


def test_the_interpreter_waits_at_exit_and_reports_what_nobody_asked_for(tmp_path):
    result = run_python(f"""
        import atexit, os, time, storage_core as sc
        from concurrent.futures import ThreadPoolExecutor
        os.chdir({str(tmp_path)!r})

        def slow(*_):
            time.sleep(0.1)
            ThreadPoolExecutor().submit(int).result()  # As a bucket's client does.

        sc.save("slow", {{"w": 1}}, background=True, progress=slow)
        sc.save("dropped/file", {{}}, background=True)
        kept = sc.save("kept/file", {{}}, background=True)
        sc.save("asked/file", {{}}, background=True).exception()
        atexit.register(sc.save, "late", {{"w": 2}}, background=True)
    """)
    assert [sc.load(tmp_path / name, nested=True)["w"] for name in ("slow", "late")] == [1, 2]
    assert result.stderr.count("A save in the background failed") == 2
    assert re.search(r"dropped\W+file", result.stderr)
    assert re.search(r"kept\W+file", result.stderr)


@pytest.mark.posix("fork")
def test_a_forked_child_neither_waits_for_its_parents_save_nor_spoils_it(tmp_path):
    run_python(
        f"""
        import os, sys, threading, storage_core as sc
        from tests.checkpoint.commits import save, strays, version
        folder, writing, gate = {str(tmp_path)!r}, threading.Event(), threading.Event()

        def pause(done, _):
            if done:
                writing.set()
                gate.wait()

        future = save(folder, 1, 8, background=True, progress=pause)
        writing.wait()
        if not os.fork():
            assert "parent" in str(future.exception())
            save(folder, 2, 8, background=True)
            sys.exit()
        status = os.wait()[1]
        gate.set()
        assert (status, future.result()) == (0, None)
        assert (version(folder), strays(folder)) == (1, [])
    """,
        env={"PYTHONWARNINGS": "ignore"},
    )
