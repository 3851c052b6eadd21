"""Run the conformance suite on a device."""

from __future__ import annotations

import argparse
import importlib.util
import os
import sys
from contextlib import suppress
from pkgutil import resolve_name

from storage_core._base.device import Device
from storage_core._device import plugins
from storage_core._device.registry import backends
from storage_core.errors import InvalidArgumentError, StorageError

_LONGEST_TIMEOUT = 1_000_000  # Windows cannot wait much longer.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("device", metavar="DEVICE", nargs="?", help="such as opencl:0")
    parser.add_argument(
        "--backend", metavar="MODULE:CLASS", help="check this class, which need not be installed"
    )
    parser.add_argument(
        "-k",
        dest="pattern",
        metavar="PATTERN",
        default="",
        help="run only the checks whose names match, as in pytest: 'fill or stream'",
    )
    parser.add_argument(
        "-v",
        "--verbose",
        action="store_true",
        help="show each check, and tracebacks",
    )
    parser.add_argument(
        "--timeout",
        metavar="SECONDS",
        type=_seconds,
        default=120,
        help="fail and end the run if one check takes longer (default: %(default)s)",
    )


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 < (seconds := float(text)) <= _LONGEST_TIMEOUT:
            return seconds
    raise argparse.ArgumentTypeError(
        f"give a number of seconds above 0 and up to {_LONGEST_TIMEOUT}, not {text!r}"
    )


def run(arguments: argparse.Namespace) -> int:
    if not (arguments.device or arguments.backend):
        raise InvalidArgumentError("Name a device such as cpu, or give --backend MODULE:CLASS.")
    device = Device(arguments.device or "candidate")
    if device.kind == "meta":
        raise InvalidArgumentError("meta has no backend to check. Name a device such as cpu.")
    if importlib.util.find_spec("pytest") is None:
        raise StorageError(
            "check needs pytest, which is not installed. "
            "Run `pip install pytest`, or install storage-core with the extra `testing`."
        )
    if name := arguments.backend:
        sys.path.insert(0, os.getcwd())
        plugins.named[device.kind] = [plugins.Plugin(lambda: resolve_name(name), lambda: name)]
        if device.kind == "cpu" and (stand_in := backends()["cpu"].distribution) != name:
            raise StorageError(f"{name} cannot serve as cpu, so {stand_in} took its place.")
    from storage_core.testing.runner import check

    return 0 if check(device, arguments.pattern, arguments.verbose, arguments.timeout) else 1
