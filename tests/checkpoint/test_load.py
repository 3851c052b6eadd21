"""Loading gives the file's values on every device, within bounded memory."""

import os
import threading

import numpy as np
import pytest

import storage_core as sc
from storage_core._checkpoint import workers
from tests.checkpoint.samples import (
    MIB,
    contents,
    every_dtype,
    layout,
    leaks_nothing,
    noise,
    oracle,
    oracle_contents,
    pack,
)
from tests.support.parts import MINILM, SMOLLM, need_checkpoint, need_device


@pytest.fixture(autouse=True)
def _more_threads_than_cores(monkeypatch):
    monkeypatch.setattr(workers, "usable_cores", lambda: 8)


def test_every_dtype_loads_as_safetensors_wrote_it(device, path):
    oracle.save_file(every_dtype(), path, metadata={"format": "pt"})
    tensors = sc.load(path, device)
    assert contents(tensors) == contents(every_dtype())
    for tensor in tensors.values():
        assert tensor.device == sc.Device(device)
        assert tensor.storage.is_unique
        assert not tensor.storage.readonly


@pytest.mark.parametrize("model", [MINILM, SMOLLM])
def test_a_real_checkpoint_loads_exactly_in_the_memory_that_meta_predicts(device, model):
    file, before = need_checkpoint(model), sc.memory_stats("meta").allocated_bytes
    planned = sc.load(file, "meta")
    predicted = sc.memory_stats("meta").allocated_bytes - before
    before = sc.memory_stats(device).allocated_bytes
    tensors = sc.load(file, device)
    assert sc.memory_stats(device).allocated_bytes - before == predicted
    with oracle.safe_open(file, "numpy") as theirs:
        assert sorted(tensors) == sorted(planned) == sorted(theirs.keys())
        for name, tensor in tensors.items():
            assert contents({name: tensor}) == contents({name: theirs.get_tensor(name)})
    del tensors, tensor
    sc.empty_cache()


@pytest.mark.parametrize("dtype", ["float16", "float64", "float8_e4m3fn"])
def test_dtype_converts_floating_tensors_only(device, large, dtype):
    file, arrays = large
    for name, tensor in sc.load(file, device, dtype).items():
        with np.errstate(all="ignore"):
            expected = arrays[name] if name == "counts" else arrays[name].astype(dtype)
            got, numbers = tensor.to_numpy(), ~np.isnan(expected)
            assert np.array_equal(np.isnan(got), ~numbers)
        assert got.dtype == expected.dtype
        assert got[numbers].tobytes() == expected[numbers].tobytes()


def test_dtype_leaves_complex_and_bool_alone(path):
    oracle.save_file(every_dtype(), path)
    tensors = sc.load(path, dtype="float16")
    kept = {name for name, tensor in tensors.items() if tensor.dtype != "float16"}
    assert kept == {name for name in tensors if "int" in name} | {"bool", "complex64"}


def test_names_reads_only_those_tensors_in_that_order(device, large):
    file, arrays = large
    names, totals = ["small.9", "small.2", "small.0", "small.9"], set()
    tensors = sc.load(file, device, names=iter(names), progress=lambda _, total: totals.add(total))
    assert list(tensors) == names[:3]
    assert contents(tensors) == contents({name: arrays[name] for name in names})
    assert totals == {44}


def test_names_may_be_one_name_or_none_at_all(large):
    assert list(sc.load(large[0], names="small.7")) == ["small.7"]
    assert sc.load(large[0], names=[]) == {}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"names": ["wode"]}, "no tensor 'wode'. Did you mean 'wide'"),
        ({"names": [3]}, "names must be"),
        ({"names": 3}, "names must be"),
        ({"progress": True}, "progress must be"),
        ({"mmap": True, "device": "meta"}, "needs the device cpu"),
        ({"path": 0}, "path must"),
        ({"path": ""}, "path must"),
    ],
)
def test_wrong_arguments_are_refused(large, arguments, message):
    with pytest.raises(sc.InvalidArgumentError, match=message):
        sc.load(**{"path": large[0], **arguments})


@pytest.mark.parametrize("options", [{}, {"mmap": True}, {"device": "meta"}, {"dtype": "float32"}])
def test_progress_rises_from_zero_to_the_total_on_the_calling_thread(large, options):
    file, arrays = large
    calls, total = [], sum(array.nbytes for array in arrays.values())
    sc.load(file, progress=lambda *call: calls.append((*call, threading.get_ident())), **options)
    done = [call[0] for call in calls]
    assert done == sorted(set(done))
    assert (done[0], done[-1]) == (0, total)
    assert {call[1:] for call in calls} == {(total, threading.get_ident())}


@pytest.mark.posix("sparse files: Windows would write a terabyte of zeros")
def test_a_dry_run_reads_no_tensor(path):
    # The body is a terabyte of hole, which no test could read or hold.
    path.write_bytes(pack({"w": {"dtype": "F16", "shape": [2**39], "data_offsets": [0, 2**40]}}))
    os.truncate(path, path.stat().st_size + 2**40)
    tensor = sc.load(path, "meta", "float32")["w"]
    assert tensor.storage.is_meta
    assert tensor.storage.nbytes == 2**41


def test_a_limit_on_meta_answers_whether_a_checkpoint_fits(large):
    tensors = sc.load(large[0], "meta", "float32")
    needed = sc.memory_stats("meta").allocated_bytes
    del tensors
    try:
        sc.set_limit("meta", needed - 1)
        with leaks_nothing("meta"), pytest.raises(sc.OutOfMemoryError, match="do not fit") as held:
            sc.load(large[0], "meta", "float32")
        sc.set_limit("meta", needed)
        assert sc.load(large[0], "meta", "float32").keys() == large[1].keys()
        assert "the limit is" in str(held.value)
    finally:
        sc.set_limit("meta", None)


def test_a_checkpoint_that_does_not_fit_fails_before_reading(device, large):
    calls = []
    sc.set_limit(device, sc.memory_stats(device).allocated_bytes + 12 * MIB)
    with leaks_nothing(device), pytest.raises(sc.OutOfMemoryError) as held:
        sc.load(large[0], device, progress=lambda *call: calls.append(call))
    assert device in str(held.value)
    assert not calls


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_a_load_that_is_stopped_midway_leaves_no_memory_file_or_thread(device, large, error):
    def stop(done, total):
        if done:
            raise error

    with leaks_nothing(device), pytest.raises(error) as held:
        sc.load(large[0], device, "float32", progress=stop)
    assert held.traceback
    assert "storage-core-load" not in [thread.name for thread in threading.enumerate()]


def test_a_file_cut_short_during_the_load_is_refused(device, path):
    oracle.save_file({"w": noise((20 * MIB,), "uint8")}, path)
    with leaks_nothing(device), pytest.raises(sc.FileFormatError, match="truncated") as held:
        sc.load(path, device, progress=lambda *_: os.truncate(path, 9 * MIB))
    assert str(path) in str(held.value)


@pytest.mark.posix("to replace an open file")
def test_a_file_replaced_during_the_load_is_read_whole(path):
    sc.save(path, {"w": [1, 2]})
    tensors = sc.load(path, progress=lambda *_: sc.save(path, {"other": [3.0]}))
    assert tensors["w"].storage.tolist() == [1, 2]


@pytest.mark.posix("preadv")
def test_short_reads_are_continued(path, monkeypatch):
    oracle.save_file(every_dtype(), path)
    preadv = os.preadv
    monkeypatch.setattr(os, "preadv", lambda fd, to, at: preadv(fd, [to[0][:50]], at))
    assert contents(sc.load(path)) == contents(every_dtype())


def test_the_caller_reads_alone_when_no_thread_can_start(large, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert contents(sc.load(large[0])) == contents(large[1])


@pytest.mark.parametrize("nth", [1, 40, 301])
def test_a_failed_upload_is_raised_and_frees_everything(simulator, large, nth):
    failing = simulator.failing(nth, only="memcpyAsync")
    with leaks_nothing("cuda:0"), failing, pytest.raises(sc.BackendError) as held:
        sc.load(large[0], "cuda:0")
    assert held.value.__cause__ is not None


def test_staging_stays_bounded_behind_a_slow_device(simulator, path):
    path.write_bytes(pack(*layout({"w": np.zeros(40 * MIB, np.float16)})))
    sc.empty_cache()
    before = sc.memory_stats("cuda:0")
    simulator.delay()
    sc.load(path, "cuda:0", "float32")
    after = sc.memory_stats("cuda:0")
    # The tensor's last few bytes take a buffer of 4 KiB, while a large one lies idle in the cache.
    assert 0 < after.pinned_bytes - before.pinned_bytes <= 64 * MIB + 4096
    assert after.uploaded_bytes - before.uploaded_bytes == 80 * MIB  # The GPU widens them.
    sc.empty_cache()


def test_a_load_runs_on_the_callers_stream_and_is_complete_on_return(simulator, large):
    sc.load(large[0], "cuda:0")
    stream = sc.stream("cuda:0")
    sc.synchronize()
    with simulator.hold(), stream:
        tensors = sc.load(large[0], "cuda:0")
        with simulator.hold(stream.native), sc.stream("cuda:0"):
            assert contents(tensors) == contents(large[1])


def test_loads_in_several_threads_share_the_staging_slots(large):
    device, results = need_device("opencl:0"), []
    threads = [
        threading.Thread(target=lambda: results.append(sc.load(large[0], device, "bfloat16")))
        for _ in range(3)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [r["wide"].tobytes() == large[1]["wide"].tobytes() for r in results] == [True] * 3


def test_loaded_values_survive_truncating_the_file(path):
    oracle.save_file(every_dtype(), path)
    tensors = sc.load(path)
    os.truncate(path, 0)
    assert contents(tensors) == contents(every_dtype())


def test_mmap_gives_read_only_tensors_and_allocates_nothing(large):
    before = sc.memory_stats("cpu").allocated_bytes
    tensors = sc.load(large[0], mmap=True)
    assert sc.memory_stats("cpu").allocated_bytes == before
    assert contents(tensors) == contents(large[1])
    assert not tensors["wide"].numpy().flags.writeable
    with pytest.raises(sc.ReadOnlyError):
        tensors["wide"].storage.fill(0)


def test_mmap_copies_only_what_is_misaligned_or_converted(path):
    arrays = {"half": np.ones(2, "f2"), "byte": np.ones(1, "u1"), "odd": np.ones(3, "i4")}
    header, body = layout(arrays)
    text = pack(header)[8:]
    path.write_bytes(pack(text + b" " * (-len(text) % 8), body))
    for dtype, copied in ((None, {"odd"}), ("float32", {"odd", "half"})):
        tensors = sc.load(path, dtype=dtype, mmap=True)
        assert {name for name, tensor in tensors.items() if tensor.storage.is_unique} == copied
        assert all(t.storage.readonly and t.numpy().all() for t in tensors.values())


@pytest.mark.posix("to replace a mapped file")
def test_a_mapped_checkpoint_can_be_saved_over_its_own_file(path):
    oracle.save_file(every_dtype(), path)
    mapped = sc.load(path, mmap=True)
    sc.save(path, mapped)
    assert contents(mapped) == oracle_contents(path) == contents(every_dtype())
    assert contents(sc.load(path)) == contents(every_dtype())
