"""Runs the conformance suite on every backend of the project."""

import pytest

from storage_core._device.plain import PlainBackend
from storage_core.testing import BackendTests
from tests.support import plugins
from tests.support.parts import need_device


class Installed(BackendTests):
    @pytest.fixture(autouse=True)
    def _needs_device(self):
        need_device(self.device)


class TestCpu(Installed):
    device = "cpu"


class TestOpenCL(Installed):
    device = "opencl:0"


class TestCuda(Installed):
    device = "cuda:0"


class TestRocm(Installed):
    device = "rocm:0"


class TestWgpu(Installed):
    device = "wgpu:0"


@pytest.fixture(scope="module")
def plain_kind(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        yield plugins.install(PlainBackend, tmp_path_factory.mktemp("plain"), monkeypatch)


class TestPlain(BackendTests):
    """The built-in cpu backend, under another kind because the cpu plugin takes its place."""

    @pytest.fixture(autouse=True)
    def _installed(self, plain_kind):
        self.device = f"{plain_kind}:0"
