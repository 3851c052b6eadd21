"""The backends that the authors' guide builds pass the suite."""

import re

import pytest

from storage_core.testing import BackendTests
from tests.support import plugins
from tests.support.processes import ROOT

EXAMPLE = (ROOT / "docs/examples/npu_backend.py").read_text()


def test_the_guide_shows_the_code_that_is_checked():
    guide = (ROOT / "docs/backends.md").read_text()

    for name in ("Handle", "NpuBackend", "NpuFill"):
        assert re.search(rf"^class {name}:\n.*?\n(?=\n\n|```)", guide, re.S | re.M)[0] in EXAMPLE


@pytest.fixture(scope="module")
def kinds(tmp_path_factory):
    namespace = {}
    exec(EXAMPLE, namespace)
    folder = tmp_path_factory.mktemp("guide")
    with pytest.MonkeyPatch.context() as monkeypatch:
        yield {
            name: plugins.install(namespace[name], folder, monkeypatch)
            for name in ("CapableBackend", "QueuedBackend")
        }


class TestCapableBackend(BackendTests):
    backend = "CapableBackend"

    @pytest.fixture(autouse=True)
    def _installed(self, kinds):
        self.device = f"{kinds[self.backend]}:0"


class TestQueuedBackend(TestCapableBackend):
    backend = "QueuedBackend"
