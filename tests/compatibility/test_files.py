"""Files that the release saved still load."""

import pytest

import storage_core as sc
from tests.compatibility import originals
from tests.compatibility.unpickling import SAMPLES


@pytest.mark.parametrize("mmap", [False, True])
def test_a_saved_file_loads_bit_for_bit_in_every_dtype(mmap):
    def facts(tensors):
        return {name: (t.dtype, t.shape, t.tobytes()) for name, t in tensors.items()}

    loaded = sc.load(SAMPLES / "every_dtype.safetensors", mmap=mmap)
    assert facts(loaded) == facts(originals.arrays())


def test_a_saved_file_without_tensors_loads():
    assert sc.load(SAMPLES / "nothing.safetensors") == {}


def test_a_folder_that_two_writers_committed_loads():
    with sc.Checkpoint(SAMPLES / "parts") as file:
        tree = file.load(nested=True)
        assert file.metadata == {"run": "sample"}
    assert tree.pop("model")["w"].tolist() == [[0, 1, 2], [3, 4, 5]]
    assert tree.pop("scale").tolist() == 0.5
    assert tree == {"step": 7, "ranks": {0: "first", 1: "second"}}


def test_values_that_were_stored_only_as_tensors_come_back():
    tree = sc.load(SAMPLES / "long_values.safetensors", nested=True)
    assert tree == {"bytes": b"abcd", "list": [[1, 2], [3, 4]], "tuple": (0.5, 1.5, 2.5)}


def test_a_saved_tree_comes_back():
    with sc.Checkpoint(SAMPLES / "tree.safetensors") as file:
        tree, original = file.load(nested=True), originals.tree()
        assert file.metadata == {"run": "a"}
    assert [leaf.tolist() for leaf in tree.pop("state")[0]] == [[0, 1], [1.5]]
    del original["state"]
    assert repr(tree) == repr(original)
