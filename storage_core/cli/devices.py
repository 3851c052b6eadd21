"""List each backend with its devices and capabilities, or why it is unavailable."""

from __future__ import annotations

import argparse
import dataclasses
import json
from typing import Any

from storage_core.registry import backends, drivers_of
from storage_core.sizes import format_bytes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON, for programs")


def run(arguments: argparse.Namespace) -> int:
    report = {
        kind: {**dataclasses.asdict(status), "devices": _describe(kind) if status.available else []}
        for kind, status in backends().items()
    }
    if arguments.json:
        print(json.dumps(report, indent=2))
        return 0
    for kind, entry in report.items():
        print(f"{kind} ({entry['distribution']})" if entry["available"] else entry["reason"])
        for device in entry["devices"]:
            size = f", {format_bytes(device['total_bytes'])}" if device["total_bytes"] else ""
            print(f"  {device['device']:<10}{device['name']}{size}")
            if device["capabilities"]:
                print(f"  {'':<10}{', '.join(device['capabilities'])}")
    return 0


def _describe(kind: str) -> list[dict[str, Any]]:
    return [
        {
            "device": str(driver.device),
            **dataclasses.asdict(driver.info),
            "capabilities": driver.capability_names,
        }
        for driver in drivers_of(kind)
    ]
