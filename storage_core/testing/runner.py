"""Runs the suite on one device, out of reach of the user's own pytest set-up."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Generator
from pathlib import Path
from unittest import mock

import pytest

from storage_core._base.device import Device
from storage_core._device.context import DeviceContext
from storage_core._device.registry import open_device
from storage_core.backend import Compiler, PeerCopy
from storage_core.errors import InvalidArgumentError
from storage_core.testing.protocol.fast_paths import FAST_PATHS, calls_declined, calls_taken
from storage_core.testing.protocol.required import RequiredTests
from storage_core.testing.watchdog import Watchdog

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
        self._verbose = verbose
        self.fails = f"{device} FAILS the conformance suite.\n  "
        self.watchdog = Watchdog(timeout, self.fails)
        self.failure = ""
        self.skips: dict[str, str] = {}
        self.count = 0

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        print(f"{item.name} " if self._verbose else "", end="", flush=True)
        with self.watchdog.watching(item.name):
            result = yield
        self.count += 1
        if self._verbose:
            outcome = f"skipped: {self.skips[item.name]}" if item.name in self.skips else "passed"
            print("FAILED" if self.failure else outcome)
        return result

    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> None:
        if call.excinfo is None or self.failure:
            return
        if call.excinfo.errisinstance(pytest.skip.Exception):
            self.skips[item.name] = str(call.excinfo.value)
        else:
            reason = call.excinfo.exconly().removeprefix("AssertionError: ")
            self.failure = f"{item.name}: {reason}".replace("\n", "\n  ")

    @pytest.hookimpl(wrapper=True)
    def pytest_report_teststatus(self) -> Generator[None, tuple[str, str, str], tuple[str, ...]]:
        category, letter, word = yield
        return (category, "", "") if self._verbose else (category, letter, word)


def check(device: Device, pattern: str = "", verbose: bool = False, timeout: float = 120) -> bool:
    """Run the checks that match `pattern`, print the verdict, and say whether the device passed.

    If one takes longer than `timeout`, this ends the process.
    """
    run = _Run(device, verbose, timeout)
    calls_taken.clear()
    calls_declined.clear()
    try:
        with run.watchdog.watching("opening the device"):
            context = open_device(device)
        source = context.plugin.distribution()
        print(f"Checking {device}: {context.info.name}, from {source}", flush=True)
        status = _run_pytest(device, pattern, verbose, run)
    finally:
        run.watchdog.watch_exit()
    if status == pytest.ExitCode.INTERRUPTED and not run.failure:
        raise KeyboardInterrupt
    if status in (pytest.ExitCode.NO_TESTS_COLLECTED, pytest.ExitCode.USAGE_ERROR) and pattern:
        raise InvalidArgumentError(f"No check matches -k {pattern!r}. Use -v to see their names.")

    lacking = [kind.__name__ for kind, found in context.capabilities.items() if found is None]
    if _FULL_DEVICE in run.skips:
        print(f"\nThe check for a full device was skipped: {run.skips[_FULL_DEVICE]}.")
    print(f"\nCapabilities: {', '.join(context.capability_names()) or 'none'}")
    print(f"Lacks (optional): {', '.join(lacking) or 'none'}")
    for call in calls_taken + calls_declined:
        print(f"{call} took {calls_taken[call]} calls and declined {calls_declined[call]}.")
    if status != pytest.ExitCode.OK:
        print(run.fails + run.failure)
        return False
    if pattern:
        tally = f"{run.count - len(run.skips)} passed, {len(run.skips)} skipped"
        print(f"{device} passes the checks that match {pattern!r}: {tally}.")
    elif idle := _idle_fast_paths(context):
        print(f"{run.fails}Broken rule: a fast path takes some call. {idle} took none.")
        return False
    else:
        print(f"{device} passes the conformance suite.")
    return True


def _idle_fast_paths(context: DeviceContext) -> str:
    """Name those that took no call, unless they lack a compiler or a second device to take one."""
    compiler, is_alone = context.capabilities[Compiler], len(context.backend.devices()) == 1
    if compiler is not None and (problem := compiler.problem()):
        print(problem)
        return ""
    idle = [kind for call, kind in FAST_PATHS.items() if not calls_taken[call]]
    declared = [kind for kind in idle if context.capabilities[kind] is not None]
    return " and ".join(kind.__name__ for kind in declared if not (kind is PeerCopy and is_alone))


def _run_pytest(device: Device, pattern: str, verbose: bool, run: _Run) -> int:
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
            *("--import-mode=importlib", "--quiet", "-rN", "-k", f" {pattern}"),
            # Later checks build on earlier ones, so they would only repeat the first failure.
            *("--exitfirst", "--tb=short" if verbose else "--tb=no"),
        ]
        return pytest.main([*options, str(module)], plugins=[run])
