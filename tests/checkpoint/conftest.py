"""Devices and files for the tests of load and save."""

import gc

import pytest

import storage_core as sc
from storage_core._placement.devices import host_context
from storage_core.backend import Decode
from tests.checkpoint.samples import DEVICES, MIB, noise, oracle
from tests.support import cuda_simulator
from tests.support.parts import need_device


@pytest.fixture(autouse=True, scope="module")
def _starts_without_garbage():
    gc.collect()


@pytest.fixture(params=DEVICES)
def device(request):
    cuda_simulator.Violation.seen.clear()
    yield need_device(request.param)
    sc.set_limit(request.param, None)
    assert not cuda_simulator.Violation.seen


@pytest.fixture(params=["kernels", "no kernels"])
def kernels(request, monkeypatch):
    """Decode with the cpu plugin's kernels, and again with the fallbacks. Say which it is."""
    if request.param == "no kernels":
        monkeypatch.setitem(host_context().capabilities, Decode, None)
    elif host_context().capabilities[Decode] is None:
        pytest.skip("the cpu backend in use has no kernels")
    return request.param == "kernels"


@pytest.fixture
def simulator():
    if cuda_simulator.ON_GPU:
        pytest.skip("needs the simulator's controls")
    need_device("cuda:0")
    return cuda_simulator.shared()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture(scope="session")
def large(tmp_path_factory):
    """Give a file of several chunks, whose tensors end at odd places, and its arrays."""
    arrays = {
        "wide": noise((5 * MIB + 3,), "bfloat16"),
        "counts": noise((9 * MIB + 1,), "uint8", 1),
        **{f"small.{n}": noise((n,), "float32", n) for n in range(300)},
    }
    file = tmp_path_factory.mktemp("large") / "model.safetensors"
    oracle.save_file(arrays, file)
    return file, arrays
