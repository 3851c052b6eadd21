"""Fixtures for the whole suite."""

import os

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
