"""List each backend with its devices and capabilities, or why it is unavailable."""

from __future__ import annotations

import argparse
import dataclasses
import json
from typing import Any

from storage_core._base import build
from storage_core._base.sizes import format_bytes
from storage_core._device.context import DeviceContext
from storage_core._device.registry import backends, contexts_of, open_device
from storage_core.backend import Compiler
from storage_core.errors import DeviceUnavailableError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON, for programs")


def run(arguments: argparse.Namespace) -> int:
    report = {kind: dataclasses.asdict(status) for kind, status in backends().items()}
    for kind, entry in report.items():
        entry["devices"] = [_describe(d) for d in contexts_of(kind)] if entry["available"] else []
    if arguments.json:
        print(json.dumps(report, indent=2))
        return 0
    for kind, entry in report.items():
        print(f"{kind} ({entry['distribution']})" if entry["available"] else entry["reason"])
        for device in entry["devices"]:
            size = f", {format_bytes(device['total_bytes'])}" if device["total_bytes"] else ""
            print(f"  {device['device']:<9} {device['name']}{size}")
            if detail := device["reason"] or ", ".join(device["capabilities"]):
                print(f"  {'':<10}{detail}")
            if device["compiler_problem"]:
                print(f"  {'':<10}{device['compiler_problem']}")
    print(f"The core is {build.DESCRIPTION}.")
    return 0


def _describe(context: DeviceContext) -> dict[str, Any]:
    try:
        capabilities, reason = open_device(context.device).capability_names(), None
    except DeviceUnavailableError as error:
        capabilities, reason = [], str(error)
    info = dataclasses.asdict(context.info)
    return {
        "device": str(context.device),
        **info,
        "capabilities": capabilities,
        "reason": reason,
        "compiler_problem": _compiler_problem(context) if "Compiler" in capabilities else None,
    }


def _compiler_problem(context: DeviceContext) -> str | None:
    compiler: Compiler = context.capabilities[Compiler]
    try:
        return compiler.problem()
    except Exception as error:  # One device's failure must not end the listing.
        return f"The compiler could not be tried: {type(error).__name__}: {error}"
