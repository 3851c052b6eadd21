"""Run the conformance suite on a device."""

from __future__ import annotations

import argparse
import importlib.util

from storage_core._base.device import Device
from storage_core.errors import InvalidArgumentError, StorageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("device", metavar="DEVICE", help="the device to check, such as opencl:0")


def run(arguments: argparse.Namespace) -> int:
    device = Device(arguments.device)
    if device.kind == "meta":
        raise InvalidArgumentError("meta has no backend to check. Name a device such as cpu.")
    if importlib.util.find_spec("pytest") is None:
        raise StorageError(
            "check needs pytest, which is not installed. "
            "Run `pip install pytest`, or install storage-core with the extra `testing`."
        )
    from storage_core.testing.runner import check

    return 0 if check(device) else 1
