"""`direct` reads the same values past the page cache, and a dropped file closes quietly."""

import errno
import gc
import os
import warnings
from contextlib import suppress

import numpy as np
import pytest

import storage_core as sc
from storage_core._checkpoint.sources import direct
from tests.checkpoint.page_cache import cached_bytes, evict
from tests.checkpoint.samples import MIB, contents, noise
from tests.checkpoint.writers import KINDS, write

pytestmark = pytest.mark.skipif(not hasattr(os, "O_DIRECT"), reason="needs O_DIRECT")
ARRAYS = {"n": noise((3,), "int64"), "w": noise((9001, 257), "float32"), "b": noise((5,), "int8")}


@pytest.fixture
def cold(tmp_path):
    def cold(kind="safetensors"):
        path = write(kind, tmp_path / "model", ARRAYS)
        evict(path)
        if cached_bytes(path):
            pytest.skip("this file system keeps its files in memory")
        return path

    return cold


@pytest.mark.parametrize("kind", KINDS)
def test_every_format_loads_and_the_cache_does_not_grow(cold, kind):
    with sc.Checkpoint(path := cold(kind)) as file:
        evict(path)
        assert contents(file.load(direct=True)) == contents(ARRAYS)
    assert cached_bytes(path) < MIB


def test_any_part_loads_to_any_device_and_dtype(cold, device):
    with open(cold(), "rb") as opened, sc.Checkpoint(opened) as file:
        for key in (np.s_[1:], np.s_[7:8, 3:5], np.s_[::1000], np.s_[-1], np.s_[:, 1::2]):
            loaded = file.load(device, "float16", slices={"w": key}, direct=True)["w"]
            assert loaded.tobytes() == file.load(dtype="float16", slices={"w": key})["w"].tobytes()


def test_a_save_frees_the_cache_of_what_has_reached_the_disk(cold, path):
    cold()  # It skips where there is no disk.
    state = dict.fromkeys("abcdef", np.ones(16 * MIB, np.uint8))

    def wait_for_the_disk(done, _):
        for name in os.listdir("/proc/self/fd") if done == 64 * MIB else ():
            with suppress(OSError):
                os.fsync(int(name))

    sc.save(path, state, progress=wait_for_the_disk)
    assert cached_bytes(path) < 48 * MIB


@pytest.mark.parametrize("call", ["open", "preadv"])
def test_a_file_system_that_refuses_is_read_the_usual_way(cold, monkeypatch, call):
    path, real, fcntl = cold(), getattr(os, call), pytest.importorskip("fcntl")

    def refuse(first, second, *rest):
        flags = second if call == "open" else fcntl.fcntl(first, fcntl.F_GETFL)
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return real(first, second, *rest)

    monkeypatch.setattr(os, call, refuse)
    assert contents(sc.load(path, direct=True)) == contents(ARRAYS)
    assert cached_bytes(path) > 8 * MIB


def test_a_replaced_file_is_read_whole_and_a_truncated_one_is_refused(cold):
    path = cold()
    loaded = sc.load(path, direct=True, progress=lambda *_: sc.save(path, {"other": [1]}))
    assert contents(loaded) == contents(ARRAYS)
    with pytest.raises(sc.FileFormatError, match="truncated"):
        sc.load(cold(), direct=True, progress=lambda *_: os.truncate(path, MIB + 1))


@pytest.mark.parametrize("spare", [0, 100_000])
def test_a_limit_with_little_or_no_room_for_buffers_holds(cold, spare):
    path = cold()
    tensors = sc.load(path)
    needed = sc.memory_stats("cpu").allocated_bytes
    del tensors
    sc.set_limit("cpu", needed + spare)
    try:
        assert contents(sc.load(path, direct=True)) == contents(ARRAYS)
    finally:
        sc.set_limit("cpu", None)


@pytest.mark.parametrize(
    ("choice", "free", "stays_cold"), [(None, 12, True), (None, 20, False), (False, 12, False)]
)
def test_by_default_only_what_cannot_stay_cached_goes_past_the_cache(
    cold, monkeypatch, choice, free, stays_cold
):
    monkeypatch.setattr(direct, "_ALWAYS_FITS_BYTES", 0)
    monkeypatch.setattr(direct, "_free_bytes", lambda: free * MIB)
    path = cold()
    assert contents(sc.load(path, direct=choice)) == contents(ARRAYS)
    assert (cached_bytes(path) < 4 * MIB) == stays_cold
    path.read_bytes()
    monkeypatch.setattr(direct, "_bounce", None)
    assert contents(sc.load(path, direct=choice)) == contents(ARRAYS)


def test_a_disk_that_answers_at_once_is_not_taken_for_the_cache(cold, monkeypatch):
    monkeypatch.setattr(os, "RWF_NOWAIT", 0, raising=False)
    monkeypatch.setattr(direct, "_SAMPLES", 1)
    with open(path := cold(), "rb") as file:
        assert not direct._is_cached(file.fileno(), path.stat().st_size)
        file.read()
        assert direct._is_cached(file.fileno(), path.stat().st_size)


@pytest.mark.parametrize("arguments", [{"direct": "yes"}, {"direct": True, "mmap": True}])
def test_a_wrong_choice_is_refused(path, arguments):
    with pytest.raises(sc.InvalidArgumentError, match="direct"):
        sc.load(path, **arguments)


def test_a_checkpoint_that_is_dropped_gives_back_its_descriptor_quietly(path):
    sc.save(path, {"w": [1]})
    gc.collect()
    before = len(os.listdir("/proc/self/fd"))
    with warnings.catch_warnings(record=True, action="always") as caught:
        sc.Checkpoint(path).load(direct=True)
        gc.collect()
    assert (len(os.listdir("/proc/self/fd")), caught) == (before, [])
