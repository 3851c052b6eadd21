"""The backends that the authors' guide builds pass the suite."""

import re

import pytest

from storage_core.testing import BackendTests
from tests.support import plugins
from tests.support.processes import ROOT


@pytest.fixture(scope="module")
def kinds(tmp_path_factory):
    namespace = {}
    guide = (ROOT / "docs/backends.md").read_text()
    for block in re.findall(r"```python\n(.*?)```", guide, re.DOTALL):
        exec(block, namespace)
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
