"""`storage-core check`, run as a user would."""

import os
import subprocess
import sys

import pytest

from storage_core._cli import main
from tests.support import plugins
from tests.support.processes import ROOT

PLUGIN = """
import ctypes, threading, time
from tests.testing import right, wrong

class Bare(right.Backend):
    def capability(self, index, protocol):
        return self.capabilities() if protocol.__name__ == "Fill" else None

class Unreadable(right.Backend):
    handle = type("Handle", (), {k: v for k, v in vars(right.Handle).items() if k != "read"})

def backend_whose_fill(action):
    capabilities = type("Fill", (right.Capabilities,), {"fill": lambda *arguments: action()})
    return type("Backend", (right.Backend,), {"capabilities": capabilities})

Sleeping = backend_whose_fill(lambda: time.sleep(999))
Holding = backend_whose_fill(lambda: ctypes.PyDLL(None).sleep(999))  # It keeps the GIL.

class Unopenable(right.Backend):
    def devices(self):
        time.sleep(999)

class Lingering(right.Backend):
    def __init__(self):
        threading.Thread(target=time.sleep, args=[999]).start()

class Boundless(right.SmallBackend):
    room = 2**60

class Leaking(right.SmallBackend):
    # Too large to be filled, with blocks that cost the host nothing.
    room = 2**32

    def devices(self):
        return [right.protocols.DeviceInfo("large", 2**32)]

    def allocate(self, index, nbytes):
        self.room -= nbytes
        if self.room < 0:
            raise MemoryError("full")
        handle = right.Handle(right.np.empty(nbytes, "uint8"))
        handle.free = lambda: None
        return handle

class Declining(Bare):
    capabilities = backend_whose_fill(lambda: NotImplemented).capabilities

Shifted = wrong.FAULTS["write_ignores_its_offset"].backend
Small = right.SmallBackend
Misreporting = wrong.FAULTS["small_device_raises_the_drivers_error"].backend
Early = wrong.FAULTS["one_api_device_does_not_wait_on_the_host"].backend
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

    def run(device, *options, before="", **env):
        # The suite lists every device, so a backend that hangs is installed only for its own run.
        kind = device.partition(":")[0]
        if kind.title() in PLUGIN and f"{kind} =" not in entry_points:
            entry = f"[storage_core.backends]\n{kind} = plugin:{kind.title()}\n"
            plugins.write_distribution(tmp_path, f"storage-core-{kind}", entry)
        program = f"import sys\n{before}\nfrom storage_core._cli import main\nsys.exit(main())"
        return subprocess.run(
            [sys.executable, "-c", program, "check", device, *options],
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
    heading, *_, present, lacking, fills, verdict = result.stdout.splitlines()
    assert heading.startswith("Checking bare:1: second, from storage-core-mine")
    assert present == "Capabilities: Fill"
    assert fills == "fill took 60 calls and declined 0."
    assert lacking.startswith("Lacks")
    assert "Streams" in lacking
    assert "Fill" not in lacking
    assert verdict == "bare:1 passes the conformance suite."
    assert "The check for a full device was skipped: bare:1 states no size" in result.stdout
    assert {path.name for path in set(tmp_path.iterdir()) - before} <= {"__pycache__"}


def test_a_wrong_backend_exits_with_1_and_names_the_rule(check):
    result = check("overrun:0")
    assert result.returncode == 1
    _, summary = result.stdout.split("overrun:0 FAILS the conformance suite.\n")
    assert "Broken rule: fill changes nothing outside its range" in summary.splitlines()[0]


def test_one_mistake_gives_one_message(check):
    result = check("shifted:0")
    assert result.returncode == 1
    assert result.stdout.count("Broken rule") == 1
    assert "write puts the right bytes at its offset.\n  1 bytes at offset 1" in result.stdout


def test_a_fast_path_that_takes_no_call_fails(check):
    result = check("declining:0")
    assert result.returncode == 1
    assert "fill took 0 calls and declined 60." in result.stdout
    assert result.stdout.endswith("Fill took none.\n")


def test_a_class_is_checked_without_being_installed(check):
    result = check("npu:1", "--backend", "plugin:Bare", "-k", "fill_changes or is_listed")
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.startswith("Checking npu:1: second, from plugin:Bare")
    result = check("--backend=plugin:Missing")
    assert (result.returncode, result.stdout) == (1, "")
    assert "plugin:Missing cannot be imported" in result.stderr
    assert "cannot serve as cpu" in check("cpu", "--backend=plugin:Bare").stderr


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


def test_k_selects_checks_and_v_names_each_with_its_outcome(check):
    result = check("bare:0", "-v", "-k", "devices_are_described or runtime_stays")
    assert result.returncode == 0, result.stdout + result.stderr
    lines = result.stdout.splitlines()
    assert [line for line in lines if line.startswith("test_")] == [
        "test_devices_are_described passed",
        "test_the_runtime_stays_the_same skipped: bare:0 lacks Runtime",
    ]
    assert lines[-1].endswith("described or runtime_stays': 1 passed, 1 skipped.")


@pytest.mark.parametrize("pattern", ["no_such_check", "fill or"])
def test_a_pattern_that_selects_nothing_is_no_pass(check, pattern):
    result = check("bare:0", "-k", pattern)
    assert result.returncode == 1
    assert "passes" not in result.stdout
    assert f"No check matches -k {pattern!r}" in result.stderr


@pytest.mark.parametrize("seconds", ["0", "-1", "nan", "inf", "soon"])
def test_a_timeout_is_a_positive_number(seconds, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["check", "cpu", f"--timeout={seconds}"])
    assert "number of seconds above 0" in capsys.readouterr().err


def test_a_check_that_hangs_is_named_and_ends_the_run(check):
    result = check("sleeping:0", "-v", "-k", "fill_changes or window_can_be", "--timeout", "2")
    assert result.returncode == 1
    assert result.stdout.splitlines()[-2:] == [
        "sleeping:0 FAILS the conformance suite.",
        "  test_fill_changes_exactly_its_range: timed out after 2 s, so the run ends here.",
    ]
    assert "window_can_be" not in result.stdout
    assert "plugin.py" in result.stderr


@pytest.mark.parametrize(
    ("kind", "pattern", "trace"),
    [
        ("holding", "fill_changes", "in test_fill_changes_exactly_its_range"),
        ("unopenable", "described", "in devices"),
        ("lingering", "described", "in _shutdown"),
    ],
)
def test_any_other_hang_shows_where_and_exits_with_1(check, kind, pattern, trace):
    result = check(kind, "-k", pattern, "--timeout", "2")
    assert result.returncode == 1
    assert trace in result.stderr


@pytest.mark.parametrize(
    ("kind", "pattern", "status", "text"),
    [
        ("small", "fills_up", 0, "1 passed, 0 skipped"),
        ("boundless", "fills_up", 0, "full device was skipped: boundless:0 gave more than the 16"),
        ("leaking", "free_gives", 1, "Broken rule: free gives the memory back"),
        ("small", "free_gives", 0, "1 passed, 0 skipped"),
        ("misreporting", "fills_up", 1, "Broken rule: a full device raises MemoryError"),
        ("early", "export", 1, "an export waits on the host: declare HostWait"),
    ],
)
def test_full_devices_and_early_exports_decide_the_status(check, kind, pattern, status, text):
    result = check(kind, "-k", pattern)
    assert result.returncode == status
    assert text in result.stdout
