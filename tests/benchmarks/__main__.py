"""Runs the benchmarks that are named, or all that this machine can run."""

import argparse
import importlib
import pkgutil
from pathlib import Path

import storage_core as sc
from tests.benchmarks.harness import LEGEND, Report

NOT_BENCHMARKS = {"__main__", "chart", "harness"}


def benchmarks():
    modules = {module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)])}
    return sorted(name for name in modules - NOT_BENCHMARKS if not name.startswith("test_"))


def runnable():
    has_cuda = any(device.kind == "cuda" for device in sc.devices())
    return [name for name in benchmarks() if name != "cuda" or has_cuda]


def main():
    parser = argparse.ArgumentParser("python -m tests.benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(benchmarks()))
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(benchmarks()):
        parser.error(f"no such benchmark: {', '.join(sorted(unknown))}")

    report = Report()
    report.note(LEGEND)
    for name in arguments.names or runnable():
        importlib.import_module(f"tests.benchmarks.{name}").run(report)
        sc.empty_cache()
    report.summary()


if __name__ == "__main__":
    main()
