"""Runs the benchmarks that are named, or all that this machine can run."""

import argparse
import importlib
import pkgutil
from pathlib import Path

import storage_core as sc
from benchmarks.harness import LEGEND, Report, describe_machine

NOT_BENCHMARKS = {"__main__", "chart", "harness", "operands"}
CHART = Path("docs/assets/benchmark.svg")


def benchmarks():
    modules = {module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)])}
    return sorted(modules - NOT_BENCHMARKS)


def runnable():
    has_cuda = any(device.kind == "cuda" for device in sc.devices())
    return [name for name in benchmarks() if name != "cuda" or has_cuda]


def parse_arguments():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(benchmarks()))
    parser.add_argument(
        "--chart", nargs="?", const=CHART, type=Path, help=f"draw the run, by default to {CHART}"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(benchmarks()):
        parser.error(f"no such benchmark: {', '.join(sorted(unknown))}")
    if arguments.chart and arguments.names:
        parser.error("--chart draws a whole run, so name no benchmark")
    return arguments


def main():
    arguments = parse_arguments()
    report = Report()
    report.note(describe_machine())
    report.note(LEGEND)
    results = {}
    for name in arguments.names or runnable():
        results[name] = importlib.import_module(f"benchmarks.{name}").run(report)
        sc.empty_cache()
    report.summary()
    if arguments.chart:
        # Imported here because nothing else needs matplotlib.
        from benchmarks import chart

        chart.draw(report.ratios, results["sweep"], arguments.chart, caption=describe_machine())


if __name__ == "__main__":
    main()
