"""A saved tree comes back exactly, from a file that any reader of safetensors opens."""

import collections
import enum
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import storage_core as sc
from storage_core._checkpoint.formats.entries import Leaf
from storage_core._cli import main
from tests.checkpoint.samples import oracle
from tests.support.parts import need_module

PLAIN = st.one_of(
    st.none(), st.booleans(), st.integers(), st.floats(), st.binary(), st.text(st.characters())
)
KEYS = st.recursive(PLAIN, lambda keys: st.tuples(keys, keys), max_leaves=3)
TREES = st.recursive(
    PLAIN | st.sets(st.integers(0, 7)),
    lambda trees: st.lists(trees) | st.lists(trees).map(tuple) | st.dictionaries(KEYS, trees),
    max_leaves=12,
)


def edit(path, change):
    """Rewrite a file with the safetensors package, as another tool would."""
    with oracle.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    tensors = oracle.load_file(path)
    change(tensors, metadata)
    oracle.save_file(tensors, path, metadata)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(TREES, TREES)
def test_plain_values_come_back_with_their_types(tmp_path_factory, first, second):
    path, tree = tmp_path_factory.getbasetemp() / "tree.safetensors", {"a": first, 2: second}
    sc.save(path, tree)
    assert repr(sc.load(path, nested=True)) == repr(tree)


@pytest.mark.parametrize("options", [{}, {"max_shard_size": 8}])
def test_tensors_have_dotted_names_and_the_rest_is_restored(device, path, options):
    rare = [10**5000, -0.0, math.inf, "\ud83d\ude00\n\\", b"", (), {}, frozenset({(1, None)})]
    weight = sc.asstorage([1.0, 2.0], device=device)
    tree = {"model": {"w": weight}, "state": {0: [np.arange(3), None]}, "step": 7, "rare": rare}
    sc.save(path, tree, metadata={"run": "a"}, **options)
    with sc.Checkpoint(path) as file:
        assert (list(file), file.metadata) == (["model.w", "state.0.0", "step"], {"run": "a"})
        assert file.load()["step"].tolist() == 7
        assert file._tree()["state"][0][0] == Leaf("state.0.0", is_array=True)
        assert file._tree()["model"]["w"] == Leaf("model.w", is_array=False)
    back = sc.load(path, nested=True)
    assert (back["model"]["w"].tolist(), back["state"][0][0].tolist()) == ([1, 2], [0, 1, 2])
    assert (back["state"][0][1], type(back["step"]), back["rare"]) == (None, int, rare)


def test_subclasses_come_back_as_their_base_and_numpy_numbers_as_pythons(path):
    pair = collections.namedtuple("Pair", "lr on")(np.float64(0.5), np.True_)
    sc.save(path, [collections.OrderedDict(b=pair, a="x"), np.int8(3)])
    assert repr(sc.load(path, nested=True)) == "[{'b': (0.5, True), 'a': 'x'}, 3]"


def test_an_optimizer_resumes(path):
    torch = need_module("torch")
    model = torch.nn.Linear(3, 2)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    state = optimizer.state_dict()
    sc.save(path, {"optimizer": state})
    back = sc.load(path, nested=True)["optimizer"]
    assert back["param_groups"] == state["param_groups"]
    assert torch.equal(torch.from_dlpack(back["state"][1]["exp_avg"]), state["state"][1]["exp_avg"])


def cycle():
    loop = []
    loop.append(loop)
    return loop


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([1, object()], r"'a\.b\.1'"),
        (1j, r"complex at 'a\.b'"),
        (enum.IntEnum("Mode", "ON").ON, r"Mode at 'a\.b'"),
        ({object: 1}, r"type at .a\.b\."),
        ({"c": {"d": np.ones(1)}, "c.d": np.ones(1)}, r"both be stored as 'a\.b\.c\.d'"),
        (cycle(), "holds itself"),
    ],
)
def test_anything_else_is_refused_with_its_path_before_any_write(tmp_path, value, message):
    with pytest.raises(sc.StorageError, match=message):
        sc.save(tmp_path / "new", {"a": {"b": value}}, max_shard_size=1)
    with pytest.raises(sc.InvalidArgumentError, match="holds itself"):
        sc.save(tmp_path / "new", {"a": cycle()})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "change",
    [
        lambda tensors, _: tensors.pop("a.0"),
        lambda tensors, _: tensors.update(new=np.ones(1)),
        lambda _, metadata: metadata.update({"storage_core.tree": "1\ndict 99999999999\nnone"}),
        lambda _, metadata: metadata.update({"storage_core.tree": "1" + "\nlist 1" * 9999}),
    ],
)
def test_a_file_whose_record_no_longer_fits_loads_flat(path, change):
    sc.save(path, {"a": [np.ones(1), np.ones(2)]})
    edit(path, change)
    assert sc.load(path, nested=True).keys() == sc.load(path).keys() >= {"a.1"}


def test_a_newer_record_is_refused_and_its_tensors_still_load(path):
    sc.save(path, {"a": [np.ones(1)]})
    edit(path, lambda _, metadata: metadata.update({"storage_core.tree": "2\nanything"}))
    with pytest.raises(sc.FileFormatError, match=rf"{path.name}.*version 2.*Upgrade"):
        sc.load(path, nested=True)
    assert list(sc.load(path)) == ["a.0"]


def test_long_values_come_back_from_their_tensors(tmp_path, monkeypatch):
    monkeypatch.setattr("storage_core._checkpoint.formats.tree_record._MOST_REPEATED", 2)
    tree = {"b": b"abc", "floats": [0.1, 0.2, 0.3], "rows": ([1, 2], [3, 2**60]), "on": [True] * 3}
    sc.save(tmp_path / "a", tree)
    sc.commit_parts(tmp_path / "b", [sc.save_parts(tmp_path / "b", tree)])
    assert main(["convert", str(tmp_path / "b"), str(tmp_path / "c")]) == 0
    for name in "abc":
        assert repr(sc.load(tmp_path / name, "meta", "float16", nested=True)) == repr(tree)
