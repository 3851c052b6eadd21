"""Fixtures for the whole suite."""

import os
import sys

import pytest
from hypothesis import HealthCheck, settings

from tests.support import cuda_simulator, plugins

# PoCL reads this once, when it is first loaded.
os.environ.setdefault("POCL_DEVICES", "pthread pthread")
cuda_simulator.install_unless_on_gpu()

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def install_backend(tmp_path, monkeypatch):
    """Give a function that installs a backend class under a new kind, and returns the kind."""
    return lambda factory: plugins.install(factory, tmp_path, monkeypatch)


def pytest_runtest_setup(item):
    if sys.platform == "win32" and (marker := item.get_closest_marker("posix")):
        pytest.skip(f"needs {marker.args[0]}")


def pytest_collection_modifyitems(config, items):
    """Compiled code has no bytecode to watch. `nox -s pure` runs the tests that need some."""
    from storage_core._base.build import IS_COMPILED

    if IS_COMPILED:
        left_out = [item for item in items if item.get_closest_marker("pure_python")]
        config.hook.pytest_deselected(items=left_out)
        items[:] = [item for item in items if not item.get_closest_marker("pure_python")]
