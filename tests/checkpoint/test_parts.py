"""Many writers save their parts of one checkpoint, and one commit makes it the folder's."""

import itertools
import json
import multiprocessing
import os
import pickle
import random
import signal
import sys
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest

import storage_core as sc
from storage_core._checkpoint import committing
from storage_core._checkpoint.stores.local import LocalStore
from tests.checkpoint import many_writers
from tests.checkpoint.many_writers import save_all, state, step_in, weight
from tests.checkpoint.samples import leaks_nothing, oracle
from tests.checkpoint.test_damage import damaged
from tests.checkpoint.test_distributed import loads
from tests.checkpoint.test_real_programs import s3  # noqa: F401

INDEX = "model.safetensors.index.json"


@pytest.fixture(autouse=True)
def _trusts_the_stamps_of_new_files(monkeypatch):
    monkeypatch.setattr("storage_core._checkpoint.sources.local._TICK", 0)


@pytest.fixture(params=["local", pytest.param("s3", marks=pytest.mark.programs)])
def place(request, tmp_path):
    """Give a folder that does not exist yet, the options that reach it, and what it holds."""
    if request.param == "local":
        folder = tmp_path / "run"
        return SimpleNamespace(folder=folder, options={}, names=lambda: os.listdir(folder))
    system, options = request.getfixturevalue("s3")

    def names():
        prefix = f"{tmp_path.name}/"
        uploads = system.call_s3("list_multipart_uploads", Bucket="models", Prefix=prefix)
        keys = system.ls(f"models/{prefix}", refresh=True)
        keys = [*keys, *(upload["Key"] for upload in uploads.get("Uploads", ()))]
        return [key.rpartition("/")[2] for key in keys]

    folder = f"s3://models/{tmp_path.name}"
    return SimpleNamespace(folder=folder, options={"storage_options": options}, names=names)


def commit(folder, *trees, **options):
    sc.commit_parts(folder, [sc.save_parts(folder, tree) for tree in trees], **options)


def is_killed(function, *arguments):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([many_writers.__name__, *{"s3fs"} & sys.modules.keys()])
    process = context.Process(target=function, args=arguments)
    process.start()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return bool(process.exitcode)


def test_nothing_is_visible_until_the_commit_which_removes_the_old_parts(place):
    folder, options = place.folder, place.options
    receipts = save_all(folder, 1, 3, **options)
    with pytest.raises(sc.FileFormatError, match="never committed"):
        sc.load(folder, **options)
    sc.commit_parts(folder, pickle.loads(pickle.dumps(receipts)), **options)
    receipts = save_all(folder, 2, **options)
    assert step_in(folder, **options) == 1
    sc.commit_parts(folder, receipts, metadata={"run": "a"}, **options)
    assert (step_in(folder, **options), len(place.names())) == (2, 3)
    with sc.Checkpoint(folder, **options) as file:
        assert (file.format, file.metadata) == ("safetensors", {"run": "a"})
        assert file["model.w"] == sc.TensorInfo((7, 6), np.dtype("float32"), 168)


def test_readers_of_another_number_take_columns_of_what_was_saved_by_rows(tmp_path, device):
    whole = sc.astensor(weight(1)).to(device)
    commit(tmp_path, *({"w": sc.Part(whole[n : n + 2], (7, 6), (n, 0))} for n in range(0, 10, 2)))
    for rank in range(3):
        key = np.s_[:, 2 * rank : 2 * rank + 2]
        target = sc.astensor(np.zeros((2, 7), np.float16)).to(device).T
        sc.load(tmp_path, into={"w": target}, slices={"w": key})
        assert target.tolist() == weight(1)[key].tolist()


def test_the_columns_of_wide_rows_are_read_one_by_one(tmp_path):
    whole = weight(1, 4096)
    commit(tmp_path, *(state(1, rank, 2, 4096) for rank in range(2)))
    target = np.zeros((7, 1000), np.float32)
    sc.load(tmp_path, into={"model.w": target}, slices={"model.w": np.s_[:, 1000:2000]})
    assert target.tolist() == whole[:, 1000:2000].tolist()


def test_a_slice_needs_only_the_files_of_its_blocks_and_within_one_is_mapped(tmp_path):
    sc.commit_parts(tmp_path, save_all(tmp_path, 1))
    first, last = json.loads((tmp_path / INDEX).read_text())["files"]
    assert oracle.load_file(tmp_path / first)["model.w"].tolist() == weight(1)[:3].tolist()
    (tmp_path / last).unlink()
    before = sc.memory_stats("cpu").allocated_bytes
    rows = sc.load(tmp_path, names="model.w", slices={"model.w": np.s_[1:3]}, mmap=True)["model.w"]
    assert sc.memory_stats("cpu").allocated_bytes == before
    assert rows.tolist() == weight(1)[1:3].tolist()
    target = np.zeros((7, 6), np.float32)
    with leaks_nothing(), pytest.raises(sc.FileFormatError, match=f"{last}' is missing"):
        sc.load(tmp_path, into={"model.w": target})
    assert not target.any()


@pytest.mark.posix("to replace a file that is open")
def test_a_lazy_tensor_is_read_across_its_pieces_after_they_were_replaced(tmp_path, device):
    sc.commit_parts(tmp_path, save_all(tmp_path, 1, 3))
    lazy = sc.load(tmp_path, device, "float64", slices={"model.w": np.s_[:, 1:]}, lazy=True)
    sc.commit_parts(tmp_path, save_all(tmp_path, 2))
    assert lazy["model.w"].is_spilled
    assert lazy["model.w"][1:5].to_numpy().tolist() == weight(1)[1:5, 1:].tolist()
    assert lazy["model.w"].tolist() == weight(1)[:, 1:].tolist()


def test_the_trees_are_joined_and_the_first_receipt_counts(tmp_path):
    def tree(rank):
        block = sc.Part(np.full(2, rank), (2,), (0,))
        layers = [{f"own{rank}": np.full(1, rank)}, block]
        plain = {"losses": [0.5] * (rank + 1), "seed": bytes(rank + 1), "name": str(rank)}
        return {"layers": layers, "rng": {rank: (rank, None)}, **plain}

    commit(tmp_path, tree(1), tree(0), tree(1), {"flat": np.ones(1)})
    loaded = sc.load(tmp_path, nested=True)
    own, block = loaded.pop("layers")
    assert {name: each.tolist() for name, each in own.items()} == {"own1": [1], "own0": [0]}
    assert (block.tolist(), loaded.pop("flat").tolist()) == ([1, 1], [1])
    rng = {1: (1, None), 0: (0, None)}
    assert loaded == {"rng": rng, "losses": [0.5, 0.5], "seed": bytes(2), "name": "1"}
    assert len(os.listdir(tmp_path)) == 4  # The third writer added nothing.


def test_scalars_and_empty_tensors_and_an_empty_tree_are_kept(tmp_path):
    commit(tmp_path, {"s": sc.Part(np.array(2.5), (), ()), "e": sc.Part(np.ones(0), (0,), (0,))})
    assert {name: t.tolist() for name, t in sc.load(tmp_path).items()} == {"s": 2.5, "e": []}
    commit(tmp_path, {}, {})
    assert (sc.load(tmp_path, nested=True), os.listdir(tmp_path)) == ({}, [INDEX])


def rows(first, last, shape=(4, 2), dtype="int8"):
    return sc.Part(np.zeros((last - first, 2), dtype), shape, (first, 0))


@pytest.mark.parametrize(
    ("leaves", "error", "cause"),
    [
        ([rows(0, 2)], sc.InvalidArgumentError, "leave a gap"),
        ([rows(0, 1), rows(2, 4)], sc.InvalidArgumentError, "leave a gap"),
        ([rows(0, 3), rows(2, 4)], sc.InvalidArgumentError, "overlap"),
        ([rows(0, 2), rows(1, 3)], sc.InvalidArgumentError, "overlap"),
        ([rows(0, 4).data, rows(0, 2)], sc.InvalidArgumentError, "overlap"),
        ([rows(0, 2), rows(2, 4, (5, 2))], sc.ShapeMismatchError, r"\(4, 2\) .* \(5, 2\)"),
        ([np.ones(2), np.ones(3)], sc.ShapeMismatchError, "as a Part"),
        ([rows(0, 2), rows(2, 4, dtype="uint8")], sc.DTypeMismatchError, "int8 .* uint8"),
        ([None, rows(0, 4)], sc.InvalidArgumentError, "disagree"),
    ],
)
def test_parts_that_do_not_make_a_tensor_are_refused(tmp_path, leaves, error, cause):
    sc.commit_parts(tmp_path, save_all(tmp_path, 1))
    with pytest.raises(error, match=f"(?=.*'a.w').*{cause}"):
        commit(tmp_path, *({"a": {"w": leaf}} for leaf in leaves))
    assert step_in(tmp_path) == 1


def test_bad_arguments_are_refused_before_anything_is_written(tmp_path):
    for shape, offset in [((4,), (0, 0)), ((4,), (-1,)), ((-4,), (0,)), ((4.0,), (0,))]:
        with pytest.raises(sc.InvalidArgumentError):
            sc.Part([1], shape, offset)
    for part in (rows(3, 5), sc.Part(np.ones(2), (2, 2), (0, 0))):
        with pytest.raises(sc.ShapeMismatchError, match=r"'w'.*cannot start at"):
            sc.save_parts(tmp_path, {"w": part})
    with pytest.raises(sc.InvalidArgumentError, match="save_parts"):
        sc.save(tmp_path / "file", {"w": rows(0, 4)})
    for receipts in ([], None, [None], "receipt"):
        with pytest.raises(sc.InvalidArgumentError, match="receipts must list"):
            sc.commit_parts(tmp_path, receipts)
    assert not os.listdir(tmp_path)
    receipts = save_all(tmp_path, 1)
    with pytest.raises(sc.InvalidArgumentError, match="metadata"):
        sc.commit_parts(tmp_path, receipts, metadata={"step": 1})
    with pytest.raises(FileNotFoundError, match="another folder"):
        sc.commit_parts(tmp_path / "other", receipts)


def test_writers_in_the_background_keep_the_values_of_their_call_and_run_side_by_side(tmp_path):
    both, trees = threading.Barrier(2, timeout=60), [state(1, rank, 2) for rank in range(2)]
    futures = []
    for tree in trees:
        options = {"background": True, "progress": lambda done, _: done or both.wait()}
        futures.append(sc.save_parts(tmp_path, tree, **options))
        tree["model"]["w"].data[:] = 0
    sc.commit_parts(tmp_path, [future.result() for future in futures])
    assert step_in(tmp_path) == 1


def test_a_commit_can_be_repeated_and_spares_the_parts_of_the_next_checkpoint(place):
    folder, options = place.folder, place.options
    lost, first, second = (save_all(folder, step, **options) for step in range(3))
    for step, receipts in ((1, first), (1, first), (2, second)):
        sc.commit_parts(folder, receipts, **options)
        assert step_in(folder, **options) == step
    for receipts in (lost, first, [first[0], second[1]]):
        with pytest.raises(FileNotFoundError, match="cleared"):
            sc.commit_parts(folder, receipts, **options)
    assert (step_in(folder, **options), len(place.names())) == (2, 3)


@pytest.mark.parametrize("size", [50, "1GB"])
def test_parts_and_ordinary_saves_replace_each_other(tmp_path, size):
    for step in (1, 3):
        sc.save(tmp_path, {"model": {"w": weight(step)}, "step": step}, max_shard_size=size)
        assert (step_in(tmp_path), len(os.listdir(tmp_path))) == (step, 3 if size == 50 else 1)
        sc.commit_parts(tmp_path, save_all(tmp_path, step + 1, 4))
        assert (step_in(tmp_path), len(os.listdir(tmp_path))) == (step + 1, 5)


@pytest.mark.parametrize("was_one_file", [False, True])
@pytest.mark.parametrize("how", ["fail", pytest.param("kill", marks=pytest.mark.posix("it forks"))])
def test_a_stop_at_any_step_leaves_the_old_checkpoint_or_the_new(place, how, was_one_file):
    folder, options, seen = place.folder, place.options, []
    for count in itertools.count():
        if was_one_file:
            old = {"model": {"w": weight(1)}, "step": 1}
            sc.save(folder, old, max_shard_size="1GB", **options)
        else:
            sc.commit_parts(folder, save_all(folder, 1, **options), **options)
        assert len(place.names()) == (1 if was_one_file else 3), place.names()
        first = sc.save_parts(folder, state(2, 0, 2), **options)
        arguments = folder, 2, first, count, getattr(many_writers, how), options
        try:
            is_stopped = (
                is_killed(many_writers.finish, *arguments)
                if how == "kill"
                else many_writers.finish(*arguments)
            )
        except OSError as error:
            is_stopped = "injected" in str(error)
        seen.append(step_in(folder, **options))
        if not is_stopped:
            break
    assert seen == sorted(seen)
    assert seen.count(1) > 10
    assert seen.count(2) > 3


@pytest.mark.posix("it forks")
def test_killed_writers_do_not_pile_up_and_spoil_no_other(place):
    folder, options = place.folder, place.options
    waiting = sc.save_parts(folder, state(1, 0, 2), **options)
    columns = 2**21 if options else 6  # On S3, that takes an upload in parts.
    for _ in range(3):
        assert is_killed(many_writers.die_writing, folder, columns, options)
        assert len(place.names()) == 5  # Two claims, two files and one mark.
    sc.commit_parts(folder, [waiting, sc.save_parts(folder, state(1, 1, 2), **options)], **options)
    assert (step_in(folder, **options), len(place.names())) == (1, 3)


def test_a_writer_on_another_machine_is_taken_for_dead_only_after_a_day(tmp_path):
    def leave(tag, hours):
        began = time.time_ns() - hours * 3600 * 10**9
        for name in (f".storage-core-{tag}.claim", f".storage-core-{tag}-{began}-0-1.writing"):
            (tmp_path / name).touch()
        (tmp_path / f"model-{tag}-00001-of-00001.safetensors").touch()

    leave("a" * 12, 23)
    leave("b" * 12, 25)
    save_all(tmp_path, 1)
    assert [len(list(tmp_path.glob(f"*{letter * 12}*"))) for letter in "ab"] == [3, 0]


def test_a_commit_whose_parts_are_cleared_meanwhile_is_undone_and_raises(tmp_path, monkeypatch):
    sc.commit_parts(tmp_path, save_all(tmp_path, 1))
    receipts, put = save_all(tmp_path, 2), LocalStore.put

    def clear_and_put(store, *arguments):
        monkeypatch.undo()
        committing.clear(store)
        put(store, *arguments)

    monkeypatch.delattr(LocalStore, "holding")  # A bucket has no locks.
    monkeypatch.setattr(LocalStore, "put", clear_and_put)
    with pytest.raises(OSError, match="not committed"):
        sc.commit_parts(tmp_path, receipts)
    assert step_in(tmp_path) == 1


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('parts": 1', 'parts": 2', "version 2, .* Upgrade"),
        ('"model-', '"../model-', "leaves the folder"),
        ("F32[7,6]", "F32[8,6]", "leave a gap"),
        ("F32[7,6]", "I32[7,6]", "not of one checkpoint"),
        (" 1[3,0]", " 2[3,0]", "needs a dtype, a shape and blocks"),
        ('"model.w"', '"model.v"', "is missing from"),
    ],
)
def test_an_index_that_is_newer_or_wrong_says_so(tmp_path, old, new, cause):
    sc.commit_parts(tmp_path, save_all(tmp_path, 1))
    (tmp_path / INDEX).write_text((tmp_path / INDEX).read_text().replace(old, new))
    with pytest.raises(sc.FileFormatError, match=cause):
        sc.load(tmp_path)


@pytest.mark.parametrize("count", [300, pytest.param(20_000, marks=pytest.mark.soak)])
@pytest.mark.posix("file names with control characters")
def test_any_damage_to_the_index_is_refused_or_harmless(tmp_path, count):
    sc.commit_parts(tmp_path, save_all(tmp_path, 1))
    data, chance, results = (tmp_path / INDEX).read_bytes(), random.Random(count), []
    for _ in range(count):
        (tmp_path / INDEX).write_bytes(damaged(data, chance))
        results.append(loads(tmp_path))
    assert set(results) == {False, True}
