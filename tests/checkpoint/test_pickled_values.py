"""No value of a torch file blocks it, no tensor goes unlisted, and `nested` gives its tree."""

import argparse
import collections
import dataclasses
import datetime
import enum
import io
import pathlib
import pickle
import random
import warnings

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import storage_core as sc
from storage_core._checkpoint.formats import torch_tree, unpickling
from storage_core._checkpoint.formats.entries import Leaf
from tests.checkpoint.writers import torch_archive
from tests.support.parts import need_module

torch = need_module("torch")
W = torch.arange(6.0).reshape(2, 3)


def saved(value, **options):
    torch.save(value, file := io.BytesIO(), **options)
    return file


@pytest.fixture(params=["zip", "legacy", "protocol 5"])
def save(request):
    options = {
        "legacy": {"_use_new_zipfile_serialization": False},
        "protocol 5": {"pickle_protocol": 5},
    }
    return lambda value: saved(value, **options.get(request.param, {}))


def listed(file):
    return {name: tensor.to_numpy().tolist() for name, tensor in sc.load(file).items()}


class Reduced:
    """Is pickled as it is told."""

    def __init__(self, *reduction):
        self.reduction = reduction

    def __reduce__(self):
        return self.reduction


class Color(enum.Enum):
    RED = 1


class Attributes(dict):
    pass


class Items(list):
    pass


@dataclasses.dataclass
class Slotted:
    __slots__ = ("w",)
    w: object


Pair = collections.namedtuple("Pair", "first second")


def comparable(value):
    """Keep the types, which == would not tell apart."""
    if isinstance(value, sc.Tensor | torch.Tensor):
        return "tensor", np.from_dlpack(value).tolist()
    if isinstance(value, dict):
        return dict, [(comparable(key), comparable(item)) for key, item in value.items()]
    return type(value), list(map(comparable, value)) if isinstance(value, list | tuple) else value


plain = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.binary()
keys = st.sampled_from(["a", "b", 2, 0.5, None, b"a", (1, ("a",))])
trees = st.recursive(
    plain | st.just(W) | st.sets(st.integers(0, 9)),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(keys, inner),
    max_leaves=8,
)


@given(trees, st.sampled_from([2, 4]))
def test_the_tree_comes_back(tree, protocol):
    loaded = sc.load(saved(tree, pickle_protocol=protocol), nested=True)
    assert comparable(loaded) == comparable(tree)


def test_tensors_that_are_not_loaded_leave_the_tree():
    with sc.Checkpoint(saved({"a": {"w": W, "x": W}, "list": [W, 1, W], "seen": [1]})) as file:
        file.load(nested=True)["seen"].append(2)
        tree = file.load(names=["a.w", "list.2"], slices={"a.w": 1}, nested=True)
    expected = {"a": {"w": W[1]}, "list": [None, 1, W], "seen": [1]}
    assert comparable(tree) == comparable(expected)


def test_a_flat_file_gives_its_flat_dict():
    np.savez(file := io.BytesIO(), **{"a.b": np.ones(1)})
    assert list(sc.load(file, nested=True)) == ["a.b"]


def test_standard_containers_and_subclasses_come_back_as_their_base(save):
    value = [
        collections.defaultdict(list, w=W),
        collections.deque([1, W], 5),
        Attributes(lr=0.1),
        Items([W]),
    ]
    expected = [{"w": W}, [1, W], {"lr": 0.1}, [W]]
    assert comparable(sc.load(save(value), nested=True)) == comparable(expected)


def test_an_object_is_inert_and_keeps_its_tensors(save):
    file = save({"args": argparse.Namespace(lr=0.1, w=W, where=pathlib.PurePosixPath("a"))})
    loaded = sc.load(file, nested=True)["args"]
    assert (type(loaded), loaded.name, loaded.args) == (sc.Opaque, "argparse.Namespace", ())
    assert comparable(loaded.state["w"]) == comparable(W)
    assert loaded.state["where"].args == ("a",)
    with sc.Checkpoint(file) as checkpoint:
        assert list(checkpoint) == ["args.w"]
        assert list(checkpoint.metadata["args"].state) == ["lr", "where"]


def test_no_value_blocks_a_file(save):
    loop, ring = [], ([],)
    loop.append(loop)
    ring[0].append(ring)
    chain = None
    for _ in range(110):
        chain = argparse.Namespace(next=chain)
    values = {
        "things": [Color.RED, Color, len, range(3), datetime.date(2020, 1, 2), io.BytesIO(b"a")],
        "generators": [random.Random(0), torch.qint8, torch.uint3, torch.strided],
        "numpy": [np.array(["a"]), np.zeros(1, "i4,f4"), np.datetime64(1, "s"), np.dtype("f4")],
        "keys": {Color.RED: 1, 2**80: 2, 1j: 3, frozenset([1]): 4, tuple(range(40)): 5},
        "cycles": [loop, ring, chain],
        "a": {"b": 1},
        "a.b": 2,
        "w": W,
    }
    file = save(values)
    assert listed(file) == {"w": W.tolist()}
    tree = sc.load(file, nested=True)
    assert (tree["a"], tree["a.b"]) == ({"b": 1}, 2)
    assert list(tree["keys"].values()) == [1, 2, 3, 4, 5]
    assert tree["cycles"][0][0] is tree["cycles"][0]


def test_no_tensor_goes_unlisted(save):
    tagged, ordered, cells = torch.nn.Parameter(W), collections.OrderedDict(), np.empty(1, object)
    tagged.main_grad, ordered.extra, cells[0] = W + 1, W + 2, W + 3
    value = {
        "tagged": tagged,
        "ordered": ordered,
        "cells": cells,
        "slots": Slotted(W + 4),
        "pair": Pair(1, W + 5),
        "set": {W + 6},
        "keyed": {W + 7: W + 8},
        "state": Reduced(Items, (), W + 9),
    }
    found = listed(file := save(value))
    assert sorted(found.values()) == [(W + n).tolist() for n in range(10)]
    assert {"tagged", "tagged.main_grad", "ordered.extra", "slots.w", "pair.1"} < found.keys()
    assert comparable(sc.load(file, nested=True)["tagged.main_grad"]) == comparable(W + 1)


def test_a_module_and_its_optimizer_as_objects(save):
    model = torch.nn.Linear(1, 1)
    model.register_buffer("cache", W, persistent=False)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    optimizer.state[model.bias]["momentum_buffer"] = W + 1
    found = listed(save({"model": model, "optimizer": optimizer}))
    assert list(found)[:3] == ["model.weight", "model.bias", "model.cache"]
    assert found["optimizer.state.#0.momentum_buffer"] == (W + 1).tolist()


def test_numpy_arrays_are_tensors(device, save):
    base = np.arange(24).reshape(2, 3, 4)
    arrays = {
        "plain": base,
        "fortran": np.asfortranarray(base, "f4"),
        "permuted": base.transpose(1, 2, 0),
        "big": base.astype(">c8"),
        "bfloat16": base.astype(ml_dtypes.bfloat16),
        "bool": base > 5,
        "0-d": np.array(1.5),
        "empty": base[:0],
    }
    with sc.Checkpoint(save(arrays)) as file:
        loaded = file.load(device)
        assert np.array_equal(file.load(slices={"fortran": 1})["fortran"].numpy(), base[1])
        assert file._tree()["plain"] == Leaf("plain", is_array=True)
    assert list(loaded) == list(arrays)
    for name, array in arrays.items():
        assert loaded[name].dtype.name == array.dtype.name
        assert np.array_equal(loaded[name].to_numpy(), array), name


@pytest.mark.parametrize("encoding", ["qint8", "quint8", "sparse_coo", "sparse_csr", "meta"])
def test_a_tensor_that_we_cannot_hold_blocks_no_other(save, encoding):
    with warnings.catch_warnings(action="ignore"):
        odd = {
            "qint8": torch.quantize_per_tensor(W, 0.1, 0, torch.qint8),
            "quint8": torch.quantize_per_channel(W, W[0, 1:], torch.ones(2), 0, torch.quint8),
            "sparse_coo": W.to_sparse(),
            "sparse_csr": W.to_sparse_csr(),
            "meta": W.to("meta"),
        }
    with sc.Checkpoint(save({"odd": odd[encoding], "w": W})) as file:
        info = file["odd"]
        assert (info.shape, info.dtype, info.encoding) == ((2, 3), None, encoding)
        assert comparable(file.load(names="w")) == comparable({"w": W})
        with pytest.raises(sc.FileFormatError, match=f"'odd' .*{encoding}.*names="):
            file.load()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("form", ["numpy", "cpu_tensor"])
def test_a_tensor_that_was_saved_from_xla_loads(save, form, dtype):
    rebuild = getattr(torch._utils, f"_rebuild_device_tensor_from_{form}")
    data = W.T.numpy() if form == "numpy" else W.T.to(dtype)
    with sc.Checkpoint(save({"w": Reduced(rebuild, (data, dtype, "xla:0", False))})) as file:
        loaded = file.load()["w"]
        assert file._tree() == {"w": Leaf("w", is_array=False)}
    assert (f"torch.{loaded.dtype}", loaded.to_numpy().tolist()) == (str(dtype), W.T.tolist())


def test_a_tensor_that_an_older_torch_saved_from_xla_loads():
    rebuild = torch._utils._rebuild_device_tensor_from_numpy
    value = {"w": Reduced(rebuild, (W.numpy(), W.dtype, "xla:0", False))}
    data = saved(value, _use_new_zipfile_serialization=False).getvalue()
    older = data.replace(rebuild.__name__.encode(), b"_rebuild_xla_tensor")
    assert older != data
    with sc.Checkpoint(io.BytesIO(older)) as file:
        assert file.load()["w"].tolist() == W.tolist()
        assert file._tree() == {"w": Leaf("w", is_array=False)}


def test_an_array_from_python_2_has_its_bytes_as_text():
    array = pickle.dumps(np.array([1, 200], "u1"), 3)[2:].replace(b"C\2\1\xc8", b"U\2\1\xc8")
    assert b"U\2" in array
    assert listed(io.BytesIO(torch_archive(array))) == {"tensor": [1, 200]}


def test_the_limits_grow_with_the_file(monkeypatch):
    monkeypatch.setattr(unpickling, "MOST_STEPS", 1000)
    monkeypatch.setattr(torch_tree, "_MOST_VALUES", 1000)
    vocabulary = {f"word {n}": n for n in range(5000)}
    assert sc.load(saved(vocabulary), nested=True) == vocabulary


def test_objects_that_all_link_to_each_other_are_visited_once():
    nodes = [argparse.Namespace(w=W + n) for n in range(40)]
    for node in nodes:
        node.others = list(nodes)
    assert len(sc.load(saved(nodes[0]))) == 40


def test_a_chain_of_objects_may_have_any_length():
    link = b"ca\nb\nq\0" + b"h\0(" * 1500 + b"tR" * 1500 + b"."
    node, length = sc.load(io.BytesIO(torch_archive(link)), nested=True), 1
    while node.args:
        node, length = node.args[0], length + 1
    assert length == 1500
