"""The suite passes a right backend, and fails each wrong one by the rule that it breaks."""

import json

import pytest

from storage_core.testing import BackendTests
from storage_core.testing.protocol.exchange import ExchangeTests
from storage_core.testing.protocol.exports import ExportTests
from tests.support import plugins
from tests.support.processes import run_python
from tests.testing import exporting, right
from tests.testing.wrong import FAULTS

EXPORTING = exporting.NumberedBackend, exporting.ObjectBackend

CONFTEST = """
import json
from tests.testing.wrong import FAULTS

failures = {}

def pytest_pycollect_makeitem(collector, name):
    # Collecting the whole suite for every fault would take longer than running it.
    if name.startswith("test_") and not FAULTS[collector.cls.device[:-2]].test.startswith(name):
        return []

def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if item.name == FAULTS[item.cls.device[:-2]].test]

def pytest_runtest_makereport(item, call):
    if call.when == "call" and call.excinfo:
        failures[item.cls.device[:-2]] = str(call.excinfo.value)

def pytest_sessionfinish(session):
    (session.config.rootpath / "failures.json").write_text(json.dumps(failures))
"""

MODULE = """
from storage_core.testing import BackendTests
from tests.testing.wrong import FAULTS

for kind in FAULTS:
    globals()[f"Test_{kind}"] = type(kind, (BackendTests,), {"device": f"{kind}:0"})
"""


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    """Install each wrong backend under its own name, and give the suite's complaint about it."""
    folder = tmp_path_factory.mktemp("faults")
    (folder / "faulty.py").write_text(
        "from tests.testing.wrong import FAULTS\n"
        "globals().update({kind: fault.backend for kind, fault in FAULTS.items()})\n"
    )
    lines = ["[storage_core.backends]", *(f"{kind} = faulty:{kind}" for kind in FAULTS)]
    plugins.write_distribution(folder, "storage-core-faulty", "\n".join(lines))
    (folder / "pytest.ini").write_text("[pytest]\n")
    (folder / "conftest.py").write_text(CONFTEST)
    (folder / "test_faults.py").write_text(MODULE)
    run_python(
        f"import pytest; assert pytest.main(['--tb=no', {str(folder)!r}]) == 1",
        path=[folder],
        env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""},
    )
    return json.loads((folder / "failures.json").read_text())


@pytest.mark.parametrize("name", FAULTS)
def test_a_wrong_backend_fails_by_the_rule_that_it_breaks(failures, name):
    assert failures.get(name, "the suite passed").startswith(f"Broken rule: {FAULTS[name].rule}")


@pytest.fixture(scope="module")
def kinds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("right")
    with pytest.MonkeyPatch.context() as monkeypatch:
        yield {
            backend: plugins.install(backend, folder, monkeypatch)
            for backend in (right.Backend, right.QueuedBackend, *EXPORTING)
        }


class TestRightBackend(BackendTests):
    backend = right.Backend

    @pytest.fixture(autouse=True)
    def _installed(self, kinds):
        self.device = f"{kinds[self.backend]}:1"


class TestRightBackendWithStreams(TestRightBackend):
    backend = right.QueuedBackend


class TestRightExports(ExportTests, ExchangeTests):
    @pytest.fixture(autouse=True, params=EXPORTING)
    def _installed(self, kinds, request):
        self.device = f"{kinds[request.param]}:0"
