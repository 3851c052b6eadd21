"""A folder holds wholly the old checkpoint or wholly the new one, and nothing piles up in it."""

import errno
import json
import os
import threading
from contextlib import suppress
from functools import partial

import numpy as np
import pytest

import storage_core as sc
from storage_core._checkpoint import committing
from storage_core._checkpoint.stores.base import Store
from storage_core._checkpoint.stores.local import LocalStore
from tests.checkpoint import commits
from tests.checkpoint.commits import INDEX, SHARDED, SINGLE, save, strays, version
from tests.checkpoint.samples import contents, noise, oracle_contents, write_shards
from tests.support.processes import run_python


def test_shards_keep_to_their_size_and_the_index_lists_them(tmp_path):
    arrays = {name: noise((n,), "uint8") for name, n in zip("abcde", (6, 4, 30, 1, 9), strict=True)}
    folder, reports = tmp_path / "new" / "folder", []
    sc.save(folder, arrays, max_shard_size="10 B", progress=lambda *both: reports.append(both))
    index = json.loads((folder / INDEX).read_text())
    shards = [oracle_contents(folder / name) for name in sorted(set(index["weight_map"].values()))]
    assert [sorted(shard) for shard in shards] == [["a", "b"], ["c"], ["d", "e"]]
    assert index["metadata"] == {"total_size": 50}
    assert contents(sc.load(folder)) == contents(arrays)
    assert (reports[0], reports[-1], sorted(reports)) == ((0, 50), (50, 50), reports)


@pytest.mark.parametrize("size", [SHARDED, SINGLE])
def test_a_save_removes_the_shards_that_it_replaces_and_no_other_file(tmp_path, size):
    write_shards(tmp_path, {f"{name}.safetensors": {name: np.ones(1)} for name in "ab"})
    others = ["config.json", "model-00001-of-00002.safetensors", "optimizer.safetensors"]
    for name in others:
        (tmp_path / name).write_text("{}")
    save(tmp_path, 1, size)
    assert (version(tmp_path), strays(tmp_path)) == (1, others)


def test_shards_that_another_index_lists_are_kept(tmp_path):
    save(tmp_path, 1, SHARDED)
    (tmp_path / INDEX).rename(tmp_path / "model.best.safetensors.index.json")
    save(tmp_path, 2, SHARDED)
    assert version(tmp_path) == 2
    assert sc.load(tmp_path, variant="best", nested=True)["version"] == "1"


@pytest.mark.posix("fork")
@pytest.mark.parametrize(("old", "new"), commits.CHANGES)
def test_a_kill_or_a_failure_at_any_step_leaves_the_old_or_the_new(tmp_path, old, new):
    named = "del os.O_TMPFILE\n" * hasattr(os, "O_TMPFILE")  # This way has more to leave behind.
    commits.sweep(tmp_path, old, new, commits.LOCAL_STEPS + named)


@pytest.mark.posix("fork")
def test_repeated_kills_leave_one_writers_files_which_are_never_read(tmp_path):
    run_python(f"""
        import os, storage_core as sc
        from tests.checkpoint.commits import save
        sc.save
        for _ in range(4):
            if not os.fork():
                save({str(tmp_path)!r}, 1, 8, progress=lambda done, _: done > 8 and os._exit(0))
            os.wait()
    """)
    assert len(os.listdir(tmp_path)) == 3  # A claim and two shards.
    with pytest.raises(sc.FileFormatError, match="never committed"):
        sc.load(tmp_path)
    sc.save(tmp_path / "other.safetensors", {"w": [1]})
    assert list(sc.load(tmp_path)) == ["w"]


def test_an_error_from_progress_cancels_the_save(tmp_path):
    save(tmp_path, 1, SHARDED)
    with pytest.raises(ZeroDivisionError):
        save(tmp_path, 2, SHARDED, progress=lambda done, total: 1 / (total - done))
    assert (version(tmp_path), strays(tmp_path)) == (1, [])


@pytest.mark.posix("flock")
def test_a_live_writers_files_are_not_cleared(tmp_path):
    save(tmp_path, 1, SHARDED, progress=lambda *_: committing.clear(LocalStore(tmp_path)))
    assert (version(tmp_path), strays(tmp_path)) == (1, [])


@pytest.mark.parametrize("old", [SHARDED, SINGLE])
@pytest.mark.parametrize("moment", ["create", "put"])
def test_a_writer_that_is_taken_for_dead_raises_and_spoils_nothing(
    tmp_path, monkeypatch, old, moment
):
    """On a store with no locks, another save clears just before a shard or the index is written."""
    save(tmp_path, 1, old)
    call = getattr(LocalStore, moment)

    def after_clearing(store, name, *rest):
        if name == INDEX or "00002-of" in name:
            committing.clear(store)
        return call(store, name, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(LocalStore, "holding", Store.holding)
        patch.setattr(LocalStore, moment, after_clearing)
        with pytest.raises(OSError, match="not committed"):
            save(tmp_path, 2, SHARDED)
    assert version(tmp_path) == 1


@pytest.mark.posix("fork")
def test_processes_that_save_at_once_all_succeed(tmp_path):
    run_python(f"""
        import os, storage_core as sc
        from tests.checkpoint.commits import save
        sc.save
        for writer in range(3):
            if not os.fork():
                for step in range(15):
                    save({str(tmp_path)!r}, writer, 8 if (step + writer) % 3 else 99)
                os._exit(0)
        assert [os.wait()[1] for _ in range(3)] == [0] * 3
    """)
    assert version(tmp_path) in range(3)
    assert strays(tmp_path) == []


@pytest.mark.posix("to replace a file that is open")
def test_a_load_during_saves_never_gives_a_mixture(tmp_path):
    save(tmp_path, 0, SHARDED)
    sizes = [SHARDED, SHARDED, SINGLE] * 5
    thread = threading.Thread(target=lambda: [save(tmp_path, *each) for each in enumerate(sizes)])
    thread.start()
    while thread.is_alive():
        with suppress(sc.FileFormatError, FileNotFoundError):  # Its files were just removed.
            version(tmp_path)
    assert version(tmp_path) == len(sizes) - 1


@pytest.mark.posix("permission bits")
def test_new_shards_are_as_private_as_the_checkpoint_that_they_replace(tmp_path):
    save(tmp_path, 1, SINGLE)
    (tmp_path / "model.safetensors").chmod(0o600)
    save(tmp_path, 2, SHARDED)
    assert {file.stat().st_mode & 0o777 for file in tmp_path.glob("*.safetensors")} == {0o600}


@pytest.mark.parametrize(
    ("rename", "fsync"), [("ENOSYS", "ENOSYS"), ("EPERM", "EINVAL"), ("EXDEV", "ENOTSUP")]
)
def test_a_mount_without_rename_or_fsync_takes_new_files_and_keeps_old_ones(
    tmp_path, monkeypatch, rename, fsync
):
    def unsupported(code, *_, **__):
        raise OSError(code, os.strerror(code))

    monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    for name, code in {"replace": rename, "fsync": fsync}.items():
        monkeypatch.setattr(os, name, partial(unsupported, getattr(errno, code)))
    for size in (SHARDED, SINGLE):
        folder = tmp_path / str(size)
        save(folder, 1, size)
        with pytest.raises(OSError, match="cannot be replaced in one step"):
            save(folder, 2, size)
        assert version(folder) == 1
    assert strays(folder) == []


@pytest.mark.parametrize("size", [0, -1, "big", 1.5])
def test_a_bad_shard_size_is_refused(tmp_path, size):
    with pytest.raises(sc.InvalidArgumentError, match="max_shard_size"):
        save(tmp_path / "new", 1, size)
    assert not os.listdir(tmp_path)
