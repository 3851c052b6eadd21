"""`storage-core check`, run as a user would."""

import os
import subprocess
import sys

import pytest

from tests.support import plugins
from tests.support.processes import ROOT

PLUGIN = """
from tests.testing import right, wrong

class Bare(right.Backend):
    def capability(self, index, protocol):
        return self.capabilities() if protocol.__name__ == "Fill" else None

class Unreadable(right.Backend):
    handle = type("Handle", (), {k: v for k, v in vars(right.Handle).items() if k != "read"})

Overrunning = wrong.FAULTS["fill_overruns"].backend
"""


@pytest.fixture
def check(tmp_path):
    """Give a function that runs the command in `tmp_path`, where `PLUGIN` is installed."""
    (tmp_path / "plugin.py").write_text(PLUGIN)
    entry_points = (
        "[storage_core.backends]\n"
        "bare = plugin:Bare\nunreadable = plugin:Unreadable\noverrun = plugin:Overrunning\n"
    )
    plugins.write_distribution(tmp_path, "storage-core-mine", entry_points)

    def run(device, *, before="", **env):
        program = f"import sys\n{before}\nfrom storage_core._cli import main\nsys.exit(main())"
        return subprocess.run(
            [sys.executable, "-c", program, "check", device],
            cwd=tmp_path,
            env={**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)]), **env},
            capture_output=True,
            text=True,
            timeout=240,
        )

    return run


def test_a_right_backend_passes_whatever_the_users_pytest_setup(check, tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = --no-such-option\n")
    (tmp_path / "conftest.py").write_text("raise SystemExit('conftest was loaded')\n")
    (tmp_path / "test_mine.py").write_text("def test_mine(): assert False\n")
    plugins.write_distribution(tmp_path, "pytest-broken", "[pytest11]\nbroken = conftest\n")
    before = set(tmp_path.iterdir())

    result = check(
        "bare:1", PYTEST_ADDOPTS="-k nothing", PYTEST_PLUGINS="conftest", TMPDIR=str(tmp_path)
    )

    assert result.returncode == 0, result.stdout + result.stderr
    heading, *_, present, lacking, verdict = result.stdout.splitlines()
    assert heading.startswith("Checking bare:1: second, from storage-core-mine")
    assert present == "Capabilities: Fill"
    assert lacking.startswith("Lacks")
    assert "Streams" in lacking
    assert "Fill" not in lacking
    assert verdict == "bare:1 passes the conformance suite."
    assert {path.name for path in set(tmp_path.iterdir()) - before} <= {"__pycache__"}


def test_a_wrong_backend_exits_with_1_and_names_the_rule(check):
    result = check("overrun:0")
    assert result.returncode == 1
    _, summary = result.stdout.split("overrun:0 FAILS the conformance suite.\n")
    assert "Broken rule: fill changes nothing outside its range" in summary.splitlines()[0]


def test_a_missing_method_is_named_with_its_distribution(check):
    result = check("unreadable:0")
    assert result.returncode == 1
    assert "storage-core-mine is incomplete: Handle lacks read" in result.stdout.splitlines()[-1]


@pytest.mark.parametrize(
    ("device", "before", "message"),
    [
        ("bare:0", "sys.modules['pytest'] = None", "pip install pytest"),
        ("bare:2", "", "bare:2"),
        ("nosuch:0", "", "nosuch"),
        ("bare:x", "", "bare:x"),
        ("meta", "", "meta has no backend"),
    ],
)
def test_a_check_that_cannot_start_says_why_in_one_line(check, device, before, message):
    result = check(device, before=before)
    assert result.returncode != 0
    assert result.stdout == ""
    (line,) = result.stderr.splitlines()
    assert message in line
