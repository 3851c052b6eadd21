"""A release's test of a wheel refuses what is right only for a user's own install."""

import os
import subprocess
import sys

import pytest

from tests.support.processes import ROOT


@pytest.mark.parametrize("source", ["==0.1.0", " @ file:///checkout/backends/cpu"])
def test_a_pure_wheel_fails_and_so_does_a_path_in_its_extras(tmp_path, source):
    info = tmp_path / "storage_core-0.1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Name: storage-core\nRequires-Dist: storage-core-cpu{source}\n")
    env = {**os.environ, "PYTHONPATH": str(tmp_path), "STORAGE_CORE_PURE_PYTHON": "1"}
    command = [sys.executable, "-P", ROOT / "tools/check_wheel.py"]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 1
    assert "Its core is pure Python" in result.stderr
    assert ("Build it from the sdist" in result.stderr) == ("file://" in source)
