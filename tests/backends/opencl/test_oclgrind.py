"""Oclgrind finds no fault in the kernels. It exits with 0 whatever it finds, so read its log."""

import shutil
import subprocess
import sys

import pytest

from tests.support.parts import missing, need_module
from tests.support.processes import ROOT


@pytest.fixture
def findings(tmp_path):
    """Give a function that runs one of `under_oclgrind`, and returns Oclgrind's log."""
    need_module("storage_core_opencl")
    oclgrind = shutil.which("oclgrind") or missing("oclgrind is not installed")

    def run(function):
        log = tmp_path / "oclgrind.log"
        program = f"from tests.backends.opencl.under_oclgrind import {function}; {function}()"
        command = [oclgrind, "--data-races", "--log", log, sys.executable, "-c", program]
        result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=200)
        assert result.returncode == 0, result.stderr
        return log.read_text()

    return run


def test_no_kernel_strays_or_races(findings):
    assert findings("run_every_kernel") == ""


def test_a_planted_overrun_is_found(findings):
    log = findings("overrun_by_one_element")
    assert "Invalid read of size 4" in log
    assert "Invalid write of size 2" in log
