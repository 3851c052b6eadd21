"""Many tiny tensors are read a few hundred at a time."""

import gc

import numpy as np
import pytest
import safetensors.numpy

import storage_core as sc
from storage_core._base.build import IS_COMPILED
from storage_core._checkpoint.sources.local import LocalFile

ARRAYS = {f"{n:04}": np.arange(n, n + 6, dtype=np.float32).reshape(2, 3) for n in range(1000)}
ODD = {"0300": np.zeros((0, 3), np.float32), "0600": np.ones(2**19, np.float32)}


def saved(tmp_path, arrays):
    safetensors.numpy.save_file(arrays, tmp_path / "file")
    return tmp_path / "file"


@pytest.mark.parametrize("arrays", [ARRAYS, ARRAYS | ODD], ids=["alike", "odd"])
@pytest.mark.parametrize("dtype", [None, "float64"])
@pytest.mark.parametrize("step", [1, 2, -1])
def test_each_gets_its_own_values(tmp_path, arrays, dtype, step):
    names, done = list(arrays)[::step], []
    path = saved(tmp_path, arrays)
    loaded = sc.load(path, dtype=dtype, names=names, progress=lambda n, _: done.append(n))
    assert list(loaded) == names
    assert all(np.array_equal(loaded[name].numpy(), arrays[name]) for name in names)
    assert done[-1] == sum(arrays[name].nbytes for name in names)


@pytest.mark.parametrize("step", [1, -1])
def test_neighbours_share_a_read_in_any_order(tmp_path, monkeypatch, step):
    reads, read_into = [], LocalFile.read_into
    with sc.Checkpoint(saved(tmp_path, ARRAYS)) as opened:
        monkeypatch.setattr(LocalFile, "read_into", lambda *a: reads.append(read_into(*a)))
        opened.load(names=list(ARRAYS)[::step])
    assert len(reads) == 4


@pytest.mark.skipif(not IS_COMPILED, reason="only compiled code can hide them")
def test_an_open_file_gives_the_cycle_collector_no_object_for_each(tmp_path):
    path = saved(tmp_path, ARRAYS)
    gc.collect()
    before = len(gc.get_objects())
    with sc.Checkpoint(path):
        assert len(gc.get_objects()) - before < len(ARRAYS) // 2
