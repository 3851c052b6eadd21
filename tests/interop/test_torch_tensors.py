"""A torch tensor's memory is owned and checked before it is used."""

import ctypes
import weakref

import numpy as np
import pytest

import storage_core as sc
from tests.interop.libraries import torch
from tests.support.parts import need_device
from tests.support.processes import ROOT


@pytest.mark.parametrize(
    "replace",
    [lambda layer: layer.half(), lambda layer: layer.weight.set_(torch.zeros(1))],
    ids=["half", "set_"],
)
@pytest.mark.parametrize(
    "take",
    [
        sc.asstorage,
        lambda w: sc.from_native(
            np.ctypeslib.as_array(pointer_to(w), (16,)), 16, w.dtype, "cpu", owner=w
        ),
    ],
    ids=["asstorage", "from_native"],
)
def test_an_import_keeps_its_values_when_torch_replaces_the_memory(take, replace):
    layer, values = torch.nn.Linear(4, 4).requires_grad_(False), np.full((4, 4), 7, "float32")
    layer.weight.data = torch.from_numpy(values)
    memory, storage = weakref.ref(values), take(layer.weight)
    del values
    replace(layer)
    assert memory() is not None
    assert storage.tolist() == [7] * 16
    del storage
    assert memory() is None


def pointer_to(tensor):
    return ctypes.cast(tensor.data_ptr(), ctypes.POINTER(ctypes.c_float))


def test_parameters_are_data(tmp_path):
    layer = torch.nn.Linear(3, 2)
    sc.save(tmp_path / "layer.safetensors", dict(layer.named_parameters()))
    assert sc.load(tmp_path / "layer.safetensors")["bias"].storage.tolist() == layer.bias.tolist()
    uploaded = sc.astensor(layer.weight, device=need_device("opencl:0"))
    assert (uploaded.to_numpy().tolist(), uploaded.requires_grad) == (layer.weight.tolist(), False)
    assert sc.from_dlpack(layer.weight, copy=False).numpy().ctypes.data == layer.weight.data_ptr()
    assert layer.weight.requires_grad


def test_a_slice_of_a_dtensor_is_refused(tmp_path):
    from torch import distributed
    from torch.distributed.tensor import DeviceMesh, Replicate, distribute_tensor
    from torch.testing._internal.distributed.fake_pg import FakeStore

    distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        rows = distribute_tensor(torch.ones(64, 64), DeviceMesh("cpu", [0]), [Replicate()])[32:]
        with pytest.raises(sc.InvalidArgumentError, match="to_local"):
            sc.save(tmp_path / "rows.safetensors", {"rows": rows})
        assert sc.astensor(rows.to_local()).shape == (32, 64)
    finally:
        distributed.destroy_process_group()


@pytest.mark.parametrize("nbytes", [0, 200])
def test_a_view_of_a_storage_that_was_shrunk_is_refused(nbytes):
    view = torch.ones(64)[32:]
    view.untyped_storage().resize_(nbytes)
    with pytest.raises(sc.OutOfBoundsError, match="resized"):
        sc.asstorage(view)


def test_tensors_without_values_are_refused():
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(64)[32:]
    for tensor in fake, torch.nn.UninitializedParameter(), torch._efficientzerotensor(64)[32:]:
        with pytest.raises(sc.InvalidArgumentError):
            sc.asstorage(tensor)
    with pytest.raises(sc.InvalidArgumentError, match="no memory"):
        torch.vmap(sc.asstorage)(torch.ones(2, 2))


def test_the_manual_warns_of_the_calls_that_free_imported_memory():
    hazards = (ROOT / "docs/exchange.md").read_text().partition("What we cannot prevent")[2]
    assert "`share_memory_()`" in hazards
    assert "`resize_()`" in hazards


def test_a_torch_device_means_its_string():
    assert sc.Device(torch.device("cuda", 1)) == sc.Device("cuda:1") != torch.device("cuda", 1)
    assert sc.zeros(2, device=torch.device("cpu")).to(torch.device("meta")).is_meta
    assert sc.is_available(torch.device("cpu", 0))
    with pytest.raises(sc.InvalidArgumentError, match="dtype="):
        sc.zeros(2).to(torch.float16)


def test_an_empty_storage_loads_with_weights_only(tmp_path):
    torch.save([sc.zeros(0), sc.full(2, 7), sc.astensor(np.ones((0, 3)))], tmp_path / "file.pt")
    with torch.serialization.safe_globals([sc.pickles.rebuild]):
        empty, full, tensor = torch.load(tmp_path / "file.pt", weights_only=True)
    assert (empty.tolist(), full.tolist(), tensor.shape) == ([], [7, 7], (0, 3))
