"""Runs the suite on one device, out of reach of the user's own pytest set-up."""

from __future__ import annotations

import os
import sys
import tempfile
from collections import Counter
from collections.abc import Generator
from pathlib import Path
from unittest import mock

import pytest

from storage_core._base.device import Device
from storage_core._device.protocol import CAPABILITIES
from storage_core._device.registry import open_device
from storage_core.errors import InvalidArgumentError
from storage_core.testing.protocol.required import RequiredTests
from storage_core.testing.watchdog import Watchdog

_MAX_FAILURES = 10
_FULL_DEVICE = RequiredTests.test_a_device_that_fills_up_raises_memory_error.__name__

# `-k` also matches the class's name, so that holds no word which every test's name lacks.
_MODULE = """\
from storage_core.testing import BackendTests

class Test(BackendTests):
    device = "{device}"
"""


class _Run:
    """A pytest plugin that times each check, and keeps its result."""

    def __init__(self, device: Device, verbose: bool, timeout: float) -> None:
        self._device, self._verbose = device, verbose
        self.watchdog = Watchdog(timeout, self.failing_verdict)
        self.failures: list[str] = []
        self.skips: dict[str, str] = {}
        self.outcomes: dict[str, str] = {}

    def failing_verdict(self, *more: str) -> str:
        heading = f"{self._device} FAILS the conformance suite."
        return "\n  ".join([heading, *self.failures, *more])

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        if self._verbose:
            print(item.name, end=" ")
        sys.stdout.flush()
        with self.watchdog.watching(item.name):
            result = yield
        outcome = self.outcomes.setdefault(item.name, "passed")
        if self._verbose:
            print(f"{outcome}: {self.skips[item.name]}" if outcome == "skipped" else outcome)
        return result

    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> None:
        if call.excinfo is None:
            return
        if call.excinfo.errisinstance(pytest.skip.Exception):
            self.skips[item.name], self.outcomes[item.name] = str(call.excinfo.value), "skipped"
        else:
            reason = call.excinfo.exconly().removeprefix("AssertionError: ").splitlines()[0]
            self.failures.append(f"{item.name}: {reason}")
            self.outcomes[item.name] = "FAILED"

    @pytest.hookimpl(wrapper=True)
    def pytest_report_teststatus(self) -> Generator[None, tuple[str, str, str], tuple[str, ...]]:
        category, letter, word = yield
        return (category, "", "") if self._verbose else (category, letter, word)


def check(device: Device, pattern: str = "", verbose: bool = False, timeout: float = 120) -> bool:
    """Run the checks that match `pattern`, print the verdict, and say whether the device passed.

    If one takes longer than `timeout`, this ends the process.
    """
    run = _Run(device, verbose, timeout)
    try:
        with run.watchdog.watching("opening the device"):
            context = open_device(device)
        source = context.plugin.distribution()
        print(f"Checking {device}: {context.info.name}, from {source}", flush=True)
        status = _run_pytest(device, pattern, run)
    finally:
        run.watchdog.watch_exit()
    if status == pytest.ExitCode.INTERRUPTED and not run.failures:
        raise KeyboardInterrupt
    if status in (pytest.ExitCode.NO_TESTS_COLLECTED, pytest.ExitCode.USAGE_ERROR) and pattern:
        raise InvalidArgumentError(f"No check matches -k {pattern!r}. Use -v to see their names.")

    names = [protocol.__name__ for protocol in CAPABILITIES]
    present = [name for name in names if name in context.capability_names()]
    lacking = [name for name in names if name not in present]
    if _FULL_DEVICE in run.skips:
        print(f"\nThe check for a full device was skipped: {run.skips[_FULL_DEVICE]}.")
    print(f"\nCapabilities: {', '.join(present) or 'none'}")
    print(f"Lacks (optional): {', '.join(lacking) or 'none'}")
    if status != pytest.ExitCode.OK:
        print(run.failing_verdict())
    elif pattern:
        counts = Counter(run.outcomes.values())
        tally = f"{counts['passed']} passed, {counts['skipped']} skipped"
        print(f"{device} passes the checks that match {pattern!r}: {tally}.")
    else:
        print(f"{device} passes the conformance suite.")
    return status == pytest.ExitCode.OK


def _run_pytest(device: Device, pattern: str, run: _Run) -> int:
    isolation = {"PYTEST_ADDOPTS": "", "PYTEST_PLUGINS": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    with (
        tempfile.TemporaryDirectory(prefix="_") as name,
        mock.patch.dict(os.environ, isolation),
    ):
        folder = Path(name)
        # Named after its folder, so that a second check in this process imports a new module.
        module, config = folder / f"{folder.name}.py", folder / "pytest.ini"
        module.write_text(_MODULE.format(device=device))
        config.write_text("[pytest]\nconsole_output_style = classic\n")
        options = [
            *("-c", str(config), "--noconftest", "-p", "no:cacheprovider"),
            *("-p", "no:faulthandler"),  # After a failure, it would cancel the watchdog's timer.
            *("--import-mode=importlib", "--quiet", "-rN", "--tb=short"),
            *(f"--maxfail={_MAX_FAILURES}", "-k", f" {pattern}"),
        ]
        return pytest.main([*options, str(module)], plugins=[run])
