"""`load` and `save` in place of torch's own."""

import argparse
import random

import numpy as np
import pytest

import storage_core as sc
from tests.support.parts import need_module
from tests.support.processes import run_python

torch = need_module("torch")
sct = need_module("storage_core.torch")
same = torch.testing.assert_close


def trained(seed):
    torch.manual_seed(seed)
    model = torch.nn.Linear(3, 2)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1 + seed)
    model(torch.randn(3)).sum().backward()
    optimizer.step()
    return model, optimizer


@pytest.fixture(params=["ours", "torch"])
def saved(request, tmp_path):
    def save(state):
        if request.param == "ours":
            sct.save(path := tmp_path / "run.safetensors", state)
        else:
            torch.save(state, path := tmp_path / "run.pt")
        return path

    return save


def test_only_this_module_imports_torch_and_it_says_what_to_install():
    run_python("""
        import sys, pytest, storage_core as sc
        sc.load, sc.save
        assert "torch" not in sys.modules
        sys.modules["torch"] = None
        with pytest.raises(ImportError, match="pip install torch"):
            import storage_core.torch
    """)


def test_an_optimizer_and_the_random_states_come_back_as_they_were(saved):
    _, optimizer = trained(0)
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    path = saved({"optimizer": optimizer.state_dict(), "random": states})
    expected = random.random(), np.random.rand(), torch.rand(1).item()

    state, (_, other) = sct.load(path), trained(1)
    other.load_state_dict(state["optimizer"])
    random.setstate(state["random"][0])
    np.random.set_state(state["random"][1])
    torch.set_rng_state(state["random"][2])

    assert type(state["random"][1][1]) is np.ndarray
    assert (random.random(), np.random.rand(), torch.rand(1).item()) == expected
    same(other.state_dict()["state"], optimizer.state_dict()["state"], rtol=0, atol=0)
    assert other.state_dict()["param_groups"] == optimizer.state_dict()["param_groups"]


@pytest.mark.parametrize("lazy", [False, True])
def test_torchs_names_serve_for_the_device_and_the_dtype(saved, lazy):
    state = {"w": torch.rand(2, 3), "n": torch.tensor(3), "none": torch.ones(0, 2)}
    loaded = sct.load(saved(state), torch.device("cpu"), torch.bfloat16, lazy=lazy)
    expected = {n: t.bfloat16() if t.is_floating_point() else t for n, t in state.items()}
    same({name: tensor.clone() for name, tensor in loaded.items()}, expected)


def test_the_tensors_are_the_memory_that_was_read(path):
    sct.save(path, {"w": torch.ones(2**18)})
    before = sc.memory_stats("cpu").allocated_bytes
    loaded = sct.load(path)
    assert sc.memory_stats("cpu").allocated_bytes - before == loaded["w"].nbytes
    assert sct.load(path, "meta")["w"].is_meta


def test_a_device_that_torch_cannot_share_is_refused(path):
    sct.save(path, {"w": torch.ones(1)})
    with pytest.raises(sc.InvalidArgumentError, match="cpu, cuda and meta"):
        sct.load(path, "opencl")


def test_objects_stay_inert_and_hold_torch_tensors(tmp_path):
    torch.save({"args": argparse.Namespace(w=torch.ones(2))}, tmp_path / "run.pt")
    same(sct.load(tmp_path / "run.pt")["args"].state["w"], torch.ones(2))


def test_into_is_filled_in_place_and_takes_the_saved_values(saved):
    model, optimizer = trained(0)
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 7}
    path = saved({**state, "pair": (np.arange(2), "new"), "unasked": torch.ones(1)})
    other = torch.nn.Linear(3, 2)
    fresh, array = torch.optim.Adam(other.parameters()), np.zeros(2, int)
    into = {"model": other.state_dict(), "optimizer": fresh.state_dict(), "step": 0}
    into["pair"] = array, "old"

    result = sct.load(path, into=into)

    same(other.state_dict(), model.state_dict())
    same(into["optimizer"]["state"], state["optimizer"]["state"])
    assert (into["step"], into["pair"][1], array.tolist()) == (7, "new", [0, 1])
    assert result["model"]["weight"] is into["model"]["weight"]
    assert "unasked" not in result


@pytest.mark.parametrize("stray", [0, torch.zeros(1)], ids=["value", "tensor"])
def test_into_with_a_name_that_was_not_saved_changes_nothing(saved, stray):
    into = {"w": torch.zeros(2), "step": 0, "stray": stray}
    with pytest.raises((sc.StorageError, KeyError), match="stray"):
        sct.load(saved({"w": torch.ones(2), "step": 7}), into=into)
    assert (into["w"].tolist(), into["step"]) == ([0, 0], 0)


def test_a_background_save_is_safe_from_the_next_step(path):
    weight = torch.ones(2**20)
    saving = sct.save(path, {"w": weight}, background=True)
    weight.zero_()
    saving.result()
    assert sct.load(path)["w"].all()
