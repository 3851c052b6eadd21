"""Pickles are stored data. The files in samples/ are kept for good, and never written again."""

import io
import pickle
from pathlib import Path

import numpy as np
import pytest

import storage_core as sc
from storage_core import pickles
from tests.support.parts import need_device

SAMPLES = Path(__file__).parent / "samples"


def originals():
    """What the samples hold, by their kind."""
    matrix = sc.astensor(np.arange(6).reshape(2, 3), "bfloat16", requires_grad=True)
    return {
        "device": [sc.Device("cpu"), sc.Device("cuda:1")],
        "storage": [
            sc.asstorage([1.5, -2, 3, 4], "float32")[1:3],
            sc.asstorage(b"read-only"),
            sc.empty(0, "complex64"),
            sc.empty(1000, "float8_e5m2", "meta"),
            sc.asstorage([1, -2], "int64", need_device("opencl:0")),
        ],
        "tensor": [matrix, matrix.T[::-1], matrix[:, ::2], matrix[1, 2], matrix.to("meta")],
    }


def facts(value):
    if isinstance(value, sc.Device):
        return value
    is_tensor = isinstance(value, sc.Tensor)
    storage = value.storage if is_tensor else value
    geometry = (value.shape, value.requires_grad) if is_tensor else len(value)
    data = None if storage.is_meta else value.tobytes()
    return value.device, value.dtype, storage.readonly, geometry, data


class OneName(pickle.Unpickler):
    def find_class(self, module, name):
        assert (module, name) == ("storage_core.pickles", "rebuild")
        return super().find_class(module, name)


@pytest.mark.parametrize("version", range(1, pickles.VERSION + 1))
@pytest.mark.parametrize("protocol", [4, 5])
@pytest.mark.parametrize("kind", ["device", "storage", "tensor"])
def test_stored_pickles_load_and_name_one_function(kind, protocol, version):
    data = (SAMPLES / f"{kind}-v{version}-protocol{protocol}.pickle").read_bytes()
    loaded = OneName(io.BytesIO(data)).load()
    assert list(map(facts, loaded)) == list(map(facts, originals()[kind]))


@pytest.mark.parametrize("kind", ["device", "storage", "tensor"])
def test_the_format_does_not_change_without_its_version(kind):
    class Fields(pickle.Unpickler):
        def find_class(self, module, name):
            return lambda *fields: (module, name, *fields)

    stored = (SAMPLES / f"{kind}-v{pickles.VERSION}-protocol5.pickle").read_bytes()
    written = pickle.dumps(originals()[kind], 5)
    assert Fields(io.BytesIO(written)).load() == Fields(io.BytesIO(stored)).load()


def test_a_later_version_is_refused_with_the_way_out():
    with pytest.raises(sc.FileFormatError, match=r"version 99.*Upgrade"):
        pickles.rebuild(99, "storage", "fields of the future")
