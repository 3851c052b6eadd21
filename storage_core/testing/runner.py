"""Runs the suite on one device, out of reach of the user's own pytest set-up."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path
from unittest import mock

import pytest

from storage_core._base.device import Device
from storage_core._runtime.protocol import CAPABILITIES
from storage_core._runtime.registry import open_device

_MAX_FAILURES = 10

_MODULE = """\
from storage_core.testing import BackendTests

class TestDevice(BackendTests):
    device = "{device}"
"""


class _Failures:
    """A pytest plugin that keeps the first line of each failure."""

    def __init__(self) -> None:
        self.lines: list[str] = []

    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> None:
        if call.excinfo and not call.excinfo.errisinstance(pytest.skip.Exception):
            reason = call.excinfo.exconly().removeprefix("AssertionError: ").splitlines()[0]
            self.lines.append(f"{item.name}: {reason}")


def check(device: Device) -> bool:
    """Run the suite, print its verdict, and say whether the device passed."""
    context = open_device(device)
    print(
        f"Checking {device}: {context.info.name}, from {context.plugin.distribution()}", flush=True
    )

    failures = _Failures()
    status = _run_pytest(device, failures)
    if status == pytest.ExitCode.INTERRUPTED and not failures.lines:
        raise KeyboardInterrupt
    passed = status == pytest.ExitCode.OK

    names = [protocol.__name__ for protocol in CAPABILITIES]
    present = [name for name in names if name in context.capability_names()]
    lacking = [name for name in names if name not in present]
    print(f"\nCapabilities: {', '.join(present) or 'none'}")
    print(f"Lacks (optional): {', '.join(lacking) or 'none'}")
    print(f"{device} {'passes' if passed else 'FAILS'} the conformance suite.")
    for line in failures.lines:
        print(f"  {line}")
    return passed


def _run_pytest(device: Device, failures: _Failures) -> int:
    isolation = {"PYTEST_ADDOPTS": "", "PYTEST_PLUGINS": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    with (
        tempfile.TemporaryDirectory(prefix="check_") as name,
        mock.patch.dict(os.environ, isolation),
    ):
        folder = Path(name)
        # Named after its folder, so that a second check in this process imports a new module.
        module, config = folder / f"{folder.name}.py", folder / "pytest.ini"
        module.write_text(_MODULE.format(device=device))
        config.write_text("[pytest]\n")
        options = [
            *("-c", str(config), "--noconftest", "-p", "no:cacheprovider"),
            *("--import-mode=importlib", "--quiet", "-rN", "--tb=short"),
            f"--maxfail={_MAX_FAILURES}",
        ]
        return pytest.main([*options, str(module)], plugins=[failures])
