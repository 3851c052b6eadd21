"""One limit over all host memory, and the disk below it."""

import contextlib
import gc
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import storage_core as sc
from storage_core._copy import spill_files, staging
from storage_core._placement.devices import host_context
from storage_core._placement.tiers import tiers
from storage_core.testing.samples import noise
from tests.support.parts import need_device
from tests.support.processes import run_python
from tests.support.spy import EVERYTHING, Spy

KIB, MIB = 2**10, 2**20
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="looks into /proc")


@pytest.fixture(params=["cpu", "opencl:0", "wgpu:0", "cuda:0", "spy"])
def device(request, install_backend):
    name = Spy(install_backend, *EVERYTHING).first if request.param == "spy" else request.param
    yield need_device(name)
    sc.set_limit(name, None)


@pytest.fixture(autouse=True)
def _no_host_limit():
    gc.collect()
    sc.set_limit("cpu", 0, spill=True)  # What other tests still hold must not spill in this one.
    sc.set_limit("cpu", None)
    sc.empty_cache()
    yield
    sc.set_limit("cpu", None)


def limit_the_host(nbytes, **options):
    """Leave that much beside what other tests still hold, and return the limit."""
    limit = tiers[host_context()].in_use() + nbytes
    sc.set_limit("cpu", limit, **options)
    return limit


def host_bytes(device):
    return sc.memory_stats("cpu").reserved_bytes + sc.memory_stats(device).pinned_bytes


def spill_files_in(folder):
    """Return the status of each open file there."""
    found = []
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            found += [link.stat()] * os.readlink(link).startswith(str(folder))
    return found


def test_ten_times_the_limits_go_to_disk_and_come_back(device, tmp_path):
    sc.set_limit(device, MIB, spill=True)
    (folder := tmp_path / "spill").mkdir()
    limit = limit_the_host(MIB, spill=True, spill_dir=folder)
    before = sc.memory_stats(device).disk_bytes
    layers = [sc.asstorage(noise(256 * KIB) + n, device=device, copy=True) for n in range(80)]
    assert sc.memory_stats(device).disk_bytes - before >= 17 * MIB
    for n, layer in enumerate(layers):
        layer[:1].fill(n)
        assert host_bytes(device) <= limit
    for n, layer in enumerate(layers):
        assert layer.tobytes() == bytes([n]) + (noise(256 * KIB) + n)[1:].tobytes()
    del layers, layer
    assert (sc.memory_stats(device).disk_bytes - before, os.listdir(folder)) == (0, [])


def test_pinned_host_copies_are_under_the_host_limit(install_backend):
    device = Spy(install_backend, *EVERYTHING).first
    limit = limit_the_host(MIB)
    sc.set_limit(device, MIB, spill=True)
    layers = []
    with pytest.raises(sc.OutOfMemoryError, match="limit"):
        layers.extend(sc.full(256 * KIB, n, "uint8", device) for n in range(80))
    count = 4 + max(MIB - 4 * staging.chunk_bytes(), 0) // (256 * KIB)  # Staging keeps its room.
    assert (len(layers), sc.memory_stats(device).disk_bytes) == (count, 0)
    assert host_bytes(device) <= limit
    assert [set(layer.to_numpy()) for layer in layers] == [{n} for n in range(count)]


def test_staging_shrinks_to_fit_a_small_limit(device):
    data = noise(4 * MIB, "uint8").astype("float32")
    limit = limit_the_host(256 * KIB + (8 * MIB if device == "cpu" else 0))
    resident = sc.asstorage(data, "float16", device, pinned=True)
    assert np.array_equal(sc.astensor(resident)[::-2].to_numpy(), data[::-2])
    assert host_bytes(device) <= limit


def test_what_was_there_before_the_host_began_to_spill_spills_too():
    pinned = sc.full(KIB, 1, pinned_for=need_device("opencl:0"))
    small, shown = sc.full((2, 2), 2), sc.full(KIB, 3)
    array = shown.numpy()
    sc.set_limit("cpu", 0, spill=True)
    assert [one.is_spilled for one in (pinned, small, shown)] == [True, True, False]
    sc.set_limit("cpu", None)
    with pinned.reading() as values:
        assert (pinned.is_pinned, set(values), small.numpy().sum(), array[0]) == (True, {1}, 8, 3)


def test_a_cache_grows_under_a_limit_that_cannot_hold_both(device):
    sc.set_limit(device, sc.memory_stats(device).allocated_bytes + 1000 * KIB, spill=True)
    data = noise(480 * KIB).reshape(480, KIB)
    old = sc.astensor(data, device=device, copy=True)
    new = sc.zeros((600, KIB), "uint8", device)
    old[0, 0] = data[0, 0] = 7  # This pushes the new one out again.
    new[:480] = old
    assert new.tobytes() == data.tobytes() + bytes(120 * KIB)


@pytest.mark.parametrize("host_limit", [None, 0])
def test_a_copy_out_of_spilled_bytes_leaves_them_where_they_are(device, host_limit):
    data = noise(64 * 512, "uint8").astype("int32").reshape(64, 512)
    table, row = sc.astensor(data, device=device, copy=True), sc.zeros((512,), "int32", device)
    sc.set_limit("cpu", None, spill=True)
    sc.spill(table)
    sc.set_limit("cpu", host_limit, spill=True)
    sc.set_limit("cpu", None, spill=True)
    row[:] = table[9]
    copies = [row, table.take([3, 60], 0), table[2:4].clone(), table.T[5].to(dtype="float32")]
    assert [c.tolist() for c in copies] == [
        x.tolist() for x in (data[9], data[[3, 60]], data[2:4], data.T[5])
    ]
    assert table.is_spilled
    assert bool(sc.memory_stats(device).disk_bytes) == (device == "cpu" or host_limit == 0)


def test_meta_predicts_what_a_device_moves(install_backend):
    def figures(device):
        before = sc.memory_stats(device)
        sc.set_limit(device, before.allocated_bytes + 5 * KIB, spill=True)
        layers = [sc.full(KIB, 1, "uint8", device) for _ in range(12)]
        for layer in layers * 3:
            layer[:1].fill(2)
        after = sc.memory_stats(device)
        sc.set_limit(device, None)
        names = ("allocated_bytes", "spilled_bytes", "uploaded_bytes", "downloaded_bytes")
        return [getattr(after, name) - getattr(before, name) for name in names]

    assert figures("meta") == figures(Spy(install_backend, *EVERYTHING).first)


def test_a_trace_shows_the_moves(tmp_path):
    sc.set_limit("cpu", None, spill=True)
    with sc.trace() as trace:
        sc.spill(storage := sc.full(KIB, 1))
        storage.numpy()
    trace.save(tmp_path / "trace")
    assert re.findall(r'"(\w+ to \w+)"', (tmp_path / "trace").read_text()) == [
        "cpu to disk",
        "disk to cpu",
    ]


@on_linux
def test_the_space_of_a_spill_file_is_private_reused_and_given_back(tmp_path):
    sc.set_limit("cpu", None, spill=True, spill_dir=tmp_path)
    kept, changing = sc.full(KIB, 1, "uint8"), sc.full(4 * MIB, 1, "uint8")
    for value in range(5):
        sc.spill([kept, changing])
        changing[:1].fill(value)
    [status] = spill_files_in(tmp_path)
    assert (status.st_nlink, status.st_mode & 0o077) == (0, 0)
    assert (status.st_size <= 5 * MIB, status.st_blocks * 512 < MIB) == (True, True)
    del kept
    assert not spill_files_in(tmp_path)


def test_a_bad_or_missing_folder_is_named_and_loses_nothing(tmp_path):
    folder, storage = tmp_path / "spill", sc.full(KIB, 5)
    for device, options in (("cpu", {"spill": True}), ("cpu", {}), ("meta", {"spill": True})):
        with pytest.raises(sc.InvalidArgumentError, match="spill_dir"):
            sc.set_limit(device, 0, spill_dir=folder, **options)
    folder.mkdir()
    sc.set_limit("cpu", None, spill=True, spill_dir=folder)
    folder.rmdir()
    with pytest.raises(sc.OutOfMemoryError, match=re.escape(str(folder))):
        sc.spill(storage)
    assert (storage.is_spilled, set(storage.tolist())) == (False, {5})


@on_linux
def test_the_default_folder_is_not_in_memory(monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", "/dev/shm")
    assert spill_files.Disk(None).folder != Path("/dev/shm")


@pytest.mark.posix("a limit on the size of files")
def test_a_full_disk_says_so_and_loses_no_value(tmp_path):
    run_python(f"""
        import resource, pytest, storage_core as sc

        sc.set_limit("cpu", "2 MiB", spill=True, spill_dir={str(tmp_path)!r})
        resource.setrlimit(resource.RLIMIT_FSIZE, (5 << 19, resource.RLIM_INFINITY))
        layers = []
        with pytest.raises(sc.OutOfMemoryError, match="to the disk at"):
            layers.extend(sc.full(1 << 20, n, "uint8") for n in range(9))
        assert [set(layer.to_numpy()) for layer in layers] == [{{0}}, {{1}}, {{2}}, {{3}}]
        assert sc.memory_stats("cpu").disk_bytes == 2 << 20
    """)
    assert not os.listdir(tmp_path)


@pytest.mark.posix("SIGKILL")
def test_a_kill_leaves_no_file(tmp_path):
    program = f"""if True:
        import os, storage_core as sc
        sc.set_limit("cpu", None, spill=True, spill_dir={str(tmp_path)!r})
        sc.spill(storage := sc.full(1000, 1))
        assert sc.memory_stats("cpu").disk_bytes
        os.kill(os.getpid(), 9)
    """
    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGKILL
    assert not os.listdir(tmp_path)


@on_linux
def test_after_a_fork_neither_process_sees_the_writes_of_the_other(tmp_path):
    run_python(f"""
        import os, storage_core as sc
        from tests.placement.test_disk import spill_files_in

        def rewrite(storage, value):
            storage.fill(value)
            sc.spill(storage)

        sc.set_limit("cpu", None, spill=True, spill_dir={str(tmp_path)!r})
        ours, theirs = sc.full(1 << 20, 1, "uint8"), sc.full(1 << 20, 2, "uint8")
        sc.spill([ours, theirs])
        wait, go = os.pipe()
        if not (child := os.fork()):
            os.read(wait, 1)
            rewrite(theirs, 4)
            os._exit([set(ours.to_numpy()), set(theirs.to_numpy())] != [{{1}}, {{4}}])
        rewrite(ours, 3)
        os.write(go, b".")
        assert os.waitpid(child, 0)[1] == 0
        rewrite(ours, 3)
        assert spill_files_in({str(tmp_path)!r})[0].st_blocks * 512 < 5 << 19
        assert [set(ours.to_numpy()), set(theirs.to_numpy())] == [{{3}}, {{2}}]
    """)


@pytest.mark.parametrize("step", ["append", "read"])
def test_ctrl_c_in_a_move_loses_nothing(device, monkeypatch, step):
    def interrupted(*arguments):
        move(*arguments)
        raise KeyboardInterrupt

    storage, move = sc.full(MIB, 3, "uint8", device), getattr(spill_files.Extent, step)
    limit_the_host(MIB, spill=True)
    before = sc.memory_stats(device).disk_bytes
    with monkeypatch.context() as patch:
        patch.setattr(spill_files.Extent, step, interrupted)
        with pytest.raises(KeyboardInterrupt):
            sc.spill(storage) or storage[:1].fill(4)
    assert set(storage.to_numpy()) == {3}
    del storage
    assert sc.memory_stats(device).disk_bytes == before


@on_linux
def test_the_system_can_take_back_an_idle_cache_and_only_that():
    def offered():
        return (
            int(re.search(r"LazyFree:\s*(\d+)", Path("/proc/self/smaps_rollup").read_text())[1])
            * KIB
        )

    before, live = offered(), sc.full(32 * MIB, 1, "uint8")
    [sc.full(2 * MIB, 1, "uint8") for _ in range(32)]
    deadline = time.monotonic() + 30
    while offered() - before < 60 * MIB and time.monotonic() < deadline:
        time.sleep(0.05)
    assert 60 * MIB <= offered() - before <= 64 * MIB
    assert live.to_numpy().all()


@pytest.mark.parametrize("spill", [False, True])
def test_a_lower_host_limit_drops_the_copies_of_what_has_come_back(install_backend, spill):
    device = Spy(install_backend, *EVERYTHING).first
    layers = [sc.full(64 * KIB, n, "uint8", device) for n in range(8)]
    limit = limit_the_host(MIB) - MIB + 128 * KIB
    sc.spill(layers)
    sc.prefetch(layers)
    sc.set_limit("cpu", limit, spill=spill)
    assert host_bytes(device) <= limit
    assert sc.memory_stats(device).disk_bytes == 0


def test_lazy_weights_still_take_turns_once_the_host_is_full(install_backend, tmp_path):
    device, path = Spy(install_backend, *EVERYTHING).first, tmp_path / "w.safetensors"
    sc.save(path, {str(n): np.full(1024, n, "float32") for n in range(200)})
    sc.set_limit(device, 512 * KIB, spill=True)
    limit_the_host(128 * KIB)
    cache = [sc.full(4 * KIB, 7, "uint8", device) for _ in range(100)]
    weights = sc.load(path, device, lazy=True)
    refusals = gc.get_stats()[-1]["collections"]  # Each costs a full collection.
    for weight in [*weights.values()] * 2:
        with weight.native(write=False):
            pass
    assert gc.get_stats()[-1]["collections"] - refusals < 20
    path = tmp_path / "state.safetensors"
    sc.save(path, {"cache": cache[0], "last": cache[-1], "weight": weights["9"]})
    saved = sc.load(path)
    assert (saved["cache"][0].item(), saved["weight"][0].item()) == (7, 9)


@pytest.mark.parametrize("background", [False, True])
def test_host_tensors_that_fill_the_limit_are_saved_with_those_on_disk(tmp_path, background):
    path = tmp_path / "w.safetensors"
    limit_the_host(MIB, spill=True)
    layers = {str(n): sc.full(128 * KIB, n, "uint8") for n in range(20)}
    saving = sc.save(path, layers, background=background)
    if background:
        saving.result()
    assert [sc.load(path)[name][-1].item() for name in ("0", "19")] == [0, 19]


def test_a_staged_download_shrinks_to_fit_a_small_limit(install_backend):
    data = noise(4 * MIB, "uint8")
    resident = sc.asstorage(data, device=Spy(install_backend, *EVERYTHING, stage_from=1).first)
    limit_the_host(MIB)
    assert np.array_equal(resident.to_numpy(), data)


def test_a_prefetch_does_not_spill_what_it_was_asked_for():
    gc.collect()
    sc.set_limit("cpu", sc.memory_stats("cpu").allocated_bytes + 40 * 2**16, spill=True)
    away = [sc.full(2**16, 1, "uint8") for _ in range(10)]
    sc.spill(away)
    resident, others = ([sc.full(2**16, 2, "uint8") for _ in range(19)] for _ in range(2))
    sc.prefetch(resident + away)
    sc.synchronize("cpu")
    assert not any(storage.is_spilled for storage in resident + away)
    assert any(storage.is_spilled for storage in others)
