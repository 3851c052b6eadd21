"""A torch tensor's memory is owned and checked before it is used."""

import ctypes
import threading
import weakref
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest

import storage_core as sc
from tests.interop.libraries import torch
from tests.support.parts import need_device
from tests.support.processes import run_python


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


def adopted(tensor):
    array = np.ctypeslib.as_array(pointer_to(tensor), tuple(tensor.shape))
    return sc.from_native(array, len(tensor), "float32", "cpu", owner=tensor)


@pytest.mark.parametrize("take", [sc.asstorage, adopted])
@pytest.mark.parametrize("share", [torch.Tensor.share_memory_, ForkingPickler.dumps])
def test_an_import_keeps_its_memory_when_torch_shares_the_tensor(take, share):
    values = np.full(1000, 7, "float32")
    tensor, memory = torch.from_numpy(values), weakref.ref(values)
    ours = take(tensor[500:])
    del values
    share(tensor)
    assert tensor.is_shared()
    assert memory() is not None
    assert ours.tolist() == [7] * 500
    del ours
    assert memory() is None
    assert (tensor.is_shared(), tensor.tolist()) == (True, [7] * 1000)


@pytest.mark.posix("fork")
def test_an_import_survives_a_data_loader():
    run_python("""
        import torch, storage_core as sc
        x = torch.full((2**24,), 3.0)
        ours = sc.astensor(x)
        next(iter(torch.utils.data.DataLoader([0], num_workers=1, collate_fn=lambda _: x[:1])))
        queue = torch.multiprocessing.Queue()
        queue.put(x)
        assert queue.get().is_shared() and (ours.numpy() == 3).all()
    """)


def test_a_tensor_resizes_again_once_the_last_import_of_its_storage_has_gone():
    tensor = torch.arange(8.0)
    address, held = tensor.data_ptr(), [sc.astensor(tensor), adopted(tensor[4:])]
    held.append(sc.astensor(tensor[::2]).numpy())
    while held:
        with pytest.raises(RuntimeError, match="not resizable"):
            tensor.untyped_storage().resize_(0)
        del held[0]
    assert tensor.data_ptr() == address
    assert tensor.resize_(2**16)[:8].tolist() == list(range(8))
    assert sc.astensor(tensor)[7].item() == 7
    assert tensor.untyped_storage().resize_(0).nbytes() == 0


def test_a_shared_tensor_stays_shared_while_it_is_imported():
    tensor = torch.zeros(4).share_memory_()
    ours = sc.astensor(tensor)
    assert tensor.is_shared()
    tensor.share_memory_().fill_(2)
    assert ours.tolist() == [2] * 4


def test_threads_import_one_storage_at_once():
    tensor, resizable = torch.ones(8), []

    def work():
        for _ in range(200):
            ours = sc.astensor(tensor)
            resizable.append(tensor.untyped_storage().resizable())
            del ours

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert resizable == [False] * 800
    assert tensor.resize_(64)[:8].tolist() == [1] * 8


@pytest.mark.parametrize("name", ["model.safetensors", "model.pt"])
def test_training_on_a_mapped_file_changes_neither_the_file_nor_another_load(tmp_path, name):
    path, state = tmp_path / name, {"first": torch.zeros(2000), "w": torch.ones(3000)}
    torch.save(state, path) if name.endswith(".pt") else sc.save(path, state)
    stored = path.read_bytes()
    with sc.Checkpoint(path) as file:
        earlier, mapped = file.load(mmap=True)["w"], file.load(names=["w"], mmap=True)["w"]
        weight = torch.nn.Parameter(torch.from_dlpack(mapped))
        weight.sum().backward()
        torch.optim.SGD([weight], lr=0.5).step()
        assert weight.tolist() == [0.5] * 3000
        assert earlier.tolist() == file.load(mmap=True)["w"].tolist() == [1] * 3000
    assert (mapped.readonly, mapped.numpy().flags.writeable) == (True, False)
    assert path.read_bytes() == stored


def test_autograd_notices_a_load_into_its_weights_but_not_a_refused_one(tmp_path):
    path, layer = tmp_path / "layer.safetensors", torch.nn.Linear(2, 2)
    sc.save(path, torch.nn.Linear(2, 2).state_dict())
    loss = layer(torch.ones(2, requires_grad=True)).sum()
    with pytest.raises(sc.ShapeMismatchError):
        sc.load(path, into={**layer.state_dict(), "bias": torch.ones(3)})
    loss.backward(retain_graph=True)
    sc.load(path, into=layer.state_dict())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        frozen = torch.zeros(2)
    sc.load(path, into={"bias": frozen})
    assert frozen.tolist() == layer.bias.tolist()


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
