"""How devices are spelled, compared and found."""

import copy
import pickle

import pytest

import storage_core as sc
from tests.support.parts import need_device


@pytest.mark.parametrize(
    ("spelling", "kind", "index", "printed"),
    [
        ("cpu", "cpu", 0, "cpu"),
        ("cpu:0", "cpu", 0, "cpu"),
        ("meta:0", "meta", 0, "meta"),
        ("cuda", "cuda", 0, "cuda:0"),
        ("  CUDA:1\n", "cuda", 1, "cuda:1"),
        ("xpu", "opencl", 0, "opencl:0"),
        ("XPU:12", "opencl", 12, "opencl:12"),
        ("never_installed:3", "never_installed", 3, "never_installed:3"),
    ],
)
def test_a_spelling_is_parsed_and_round_trips(spelling, kind, index, printed):
    device = sc.Device(spelling)
    assert (device.kind, device.index, str(device)) == (kind, index, printed)
    assert len({device, sc.Device(printed), sc.Device(device)}) == 1
    assert printed in repr(device)


@pytest.mark.parametrize(
    "spelling",
    ["", " ", ":0", "cuda:", "cuda:-1", "cuda:1.0", "cuda:x", "cuda:0:1", "cuda: 1", 0, b"cpu", []],
)
def test_a_malformed_device_is_refused_by_name(spelling):
    for use in (sc.Device, sc.memory_stats, lambda device: sc.empty(1, device=device)):
        with pytest.raises(sc.InvalidArgumentError) as caught:
            use(spelling)
        assert repr(spelling) in str(caught.value)


def test_a_device_equals_only_devices():
    assert sc.Device("cpu") != "cpu"
    assert sc.Device("cuda:0") != sc.Device("cuda:1")
    assert sc.Device("cuda:0") != sc.Device("opencl:0")


@pytest.mark.parametrize("name", ["kind", "index"])
def test_a_device_cannot_be_changed(name):
    with pytest.raises(AttributeError):
        setattr(sc.Device("cpu"), name, 1)


def test_a_device_survives_pickle_and_copy():
    device = sc.Device("cuda:1")
    assert pickle.loads(pickle.dumps(device)) == copy.deepcopy(device) == device


def test_every_spelling_reaches_the_same_memory():
    storage = sc.empty(1, device=need_device("opencl:1"))
    for spelling in ("xpu:1", " OpenCL:1 ", sc.Device("xpu:1")):
        assert storage.to(spelling) is storage


@pytest.mark.parametrize("device", ["cpu:1", "meta:1"])
def test_cpu_and_meta_have_only_index_zero(device):
    with pytest.raises(sc.DeviceUnavailableError, match=device):
        sc.empty(1, device=device)


def test_cpu_and_meta_have_no_runtime():
    assert sc.runtime("cpu") is None
    assert sc.runtime("meta") is None
