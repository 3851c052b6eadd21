"""Backends that others wrote for `api_version` 1 still pass the conformance suite."""

import itertools

import numpy as np
import pytest

import storage_core as sc
from storage_core.testing import BackendTests
from tests.compatibility import strict_backend
from tests.compatibility.samples.new_backend import NpuBackend
from tests.support import plugins


@pytest.fixture(scope="module")
def kinds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with pytest.MonkeyPatch.context() as monkeypatch:
        yield {
            "template": plugins.install(NpuBackend, folder, monkeypatch),
            "strict": plugins.install(strict_backend.StrictBackend, folder, monkeypatch),
        }


@pytest.fixture(autouse=True)
def _no_promise_is_broken():
    strict_backend.objections.clear()
    yield
    assert strict_backend.objections == []


class TestWhatNewBackendWrote(BackendTests):
    @pytest.fixture(autouse=True)
    def _installed(self, kinds):
        self.device = f"{kinds['template']}:0"


class TestEveryCapability(BackendTests):
    @pytest.fixture(autouse=True)
    def _installed(self, kinds):
        self.device = f"{kinds['strict']}:0"


class TestWithoutHostMemory(BackendTests):
    @pytest.fixture(autouse=True)
    def _installed(self, kinds):
        self.device = f"{kinds['strict']}:1"


def supported_floats():
    """List float32 and each of ml_dtypes' small floats that the core accepts, released or not."""
    names = []
    for name in sorted(name for name in np.sctypeDict if str(name).startswith("float8_")):
        try:
            names.append(sc.empty(0, name).dtype.name)
        except sc.UnsupportedDTypeError:
            continue
    return ["float32", *names]


def test_a_dtype_added_later_is_converted_without_the_backend_hearing_of_it(kinds):
    names = supported_floats()
    assert {"float8_e4m3fn", "float8_e5m2"} <= set(names)
    for source, target in itertools.permutations(names, 2):
        values = np.array([0.5, 1, 2, 4], "float32").astype(source)
        converted = sc.asstorage(values, device=f"{kinds['strict']}:1").to(dtype=target)
        assert converted.to_numpy().astype("float32").tolist() == [0.5, 1, 2, 4]


def test_the_strict_backend_objects_to_a_dtype_that_the_release_lacked():
    plugin, capabilities = strict_backend.StrictBackend(), strict_backend.Capabilities(0)
    target, source = plugin.allocate(0, 4), plugin.allocate(0, 4)
    with pytest.raises(AssertionError, match="17 dtypes"):
        capabilities.convert(target, 0, "float8_e8m0fnu", source, 0, "float32", 1, None)
    assert "float8_e8m0fnu" in strict_backend.objections.pop()
