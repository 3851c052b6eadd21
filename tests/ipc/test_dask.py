"""Dask sizes, names, sends and spills our objects, with nothing for the user to register."""

import numpy as np
import pytest

import storage_core as sc
from storage_core._base.dtypes import NAMES
from tests.ipc.clusters import local_cluster
from tests.support.parts import need_device, need_module
from tests.support.processes import run_python

distributed = need_module("distributed")
sizeof = need_module("dask.sizeof").sizeof

MIB = 2**20


def token(value):
    return need_module("dask.tokenize").tokenize(value, ensure_deterministic=True)


@pytest.fixture(scope="module")
def client():
    # Workers spill by `sizeof` alone, above 10 MiB.
    memory = {"target": 0.01, "spill": False, "pause": False, "terminate": False}
    settings = {f"distributed.worker.memory.{name}": value for name, value in memory.items()}
    with (
        need_module("dask").config.set(settings),
        local_cluster(memory_limit=1000 * MIB) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


def test_sizeof_counts_the_bytes_that_would_travel(device):
    storage = sc.empty(MIB, "float16", device)
    grid = sc.Tensor(storage, (1024, 1024))
    repeated = sc.Tensor(storage, (10**6, 1024), (0, 1))
    sizes = [sizeof(x) // 1024 for x in (storage, storage[:1024], grid.T, grid[::2], repeated)]
    assert sizes == [2048, 2, 2048, 1024, 2]
    assert 0 < sizeof(storage.to("meta")) < 1024


def test_equal_objects_have_one_token_whatever_their_layout(device):
    grid = sc.astensor(np.arange(12).reshape(3, 4), "bfloat16", device)
    assert token(grid.T[::2]) == token(grid.T[::2].clone())
    assert token(grid.storage[4:]) == token(grid.storage[4:].clone())


def test_every_difference_changes_the_token():
    zeros = sc.zeros(4)
    different = [
        zeros,
        zeros[:0],
        zeros.view("int32"),
        zeros.to("meta"),
        zeros.to(need_device("opencl:0")),
        sc.full(4, -0.0),
        sc.asstorage(bytes(16)).view("float32"),
        sc.Tensor(zeros, 4),
        sc.Tensor(zeros, (2, 2)),
        sc.Tensor(zeros, 4, requires_grad=True),
        sc.Device("cpu"),
        sc.Device("cuda"),
    ]
    assert len(set(map(token, different))) == len(different)


def test_a_write_to_the_last_element_of_a_large_storage_changes_its_token():
    storage = sc.zeros(17 * MIB, "uint8")
    before = token(storage)
    storage[-1:].fill(1)
    assert token(storage) != before


def test_the_core_never_imports_dask_and_tokens_are_the_same_in_another_process():
    program = """
        import pickle, sys
        import storage_core as sc
        assert not {"storage_core._checkpoint", "storage_core._ipc"} & set(sys.modules)
        values = [sc.to_shared(sc.astensor([[1.5, 2]])), sc.Device("xpu")]
        pickle.dumps(values)
        values[0].__dask_tokenize__()
        assert "dask" not in sys.modules
        from dask.tokenize import tokenize
        print(tokenize(values))
    """
    expected = token([sc.astensor([[1.5, 2]]), sc.Device("opencl:0")])
    assert run_python(program).stdout.strip() == expected


def test_serialization_hands_dask_the_memory_itself_and_takes_it_back():
    tensor = sc.Tensor(sc.full(MIB, 2, "bfloat16"), (1024, 1024)).T
    header, frames = distributed.protocol.serialize({"weight": tensor})
    back = distributed.protocol.deserialize(header, frames)["weight"]
    assert back.numpy().__array_interface__ == tensor.numpy().__array_interface__


def test_every_dtype_crosses_between_workers_with_its_device_and_flags(client):
    first, second = client.nthreads()
    noise = sc.asstorage(np.random.default_rng(0).bytes(2**17))
    sent = [noise.view(name).clone() for name in NAMES]
    sent += [noise, sc.empty(0), sc.Tensor(noise, (8, 8)).T.to(need_device("opencl:1"))]
    (scattered,) = client.scatter([sent], workers=[first])
    back = client.submit(list, scattered, workers=[second]).result()
    for ours, theirs in zip(sent, back, strict=True):
        assert (repr(theirs), theirs.tobytes()) == (repr(ours), ours.tobytes())


@pytest.mark.parametrize("where", ["cpu", "opencl:0"])
def test_results_spill_to_disk_and_free_their_memory(client, where):
    worker = next(iter(client.nthreads()))
    need_device(where)
    results = [
        client.submit(sc.full, 2 * MIB, value, "bfloat16", where, workers=[worker])
        for value in range(8)
    ]
    distributed.wait(results)

    def state(dask_worker):
        return dask_worker.data.spilled_total.disk, sc.memory_stats(where).allocated_bytes

    on_disk, in_memory = client.run(state, workers=[worker])[worker]
    assert on_disk >= 20 * MIB
    assert in_memory <= 12 * MIB
    for value, storage in enumerate(client.gather(results)):
        assert (storage.device, storage.readonly) == (sc.Device(where), False)
        assert (storage.to_numpy() == value).all()


def test_our_errors_reach_the_client(client):
    with pytest.raises(sc.DeviceUnavailableError, match="nowhere"):
        client.submit(sc.zeros, 1, "int8", "nowhere").result()
