"""The fixed costs: a small allocation, a view, the import, and a million live storages."""

import subprocess
import sys

import torch
from storage_core_cpu import CpuBackend

import storage_core as sc
from benchmarks.harness import KIB, MIB, Timing, measure
from benchmarks.operands import weights


def run(report):
    report.section("Fixed costs on cpu")
    report.compare(
        "allocate and free 4 KiB",
        allocate,
        {"torch": lambda: torch.empty(1024)},
        target=0.5,
        cold=sc.empty_cache,
    )
    slicing(report)
    cloning(report)
    first_use(report)
    crowding(report)


def allocate():
    return sc.empty(1024)


def slicing(report):
    source = weights(4 * KIB)
    storage, tensor = source.storage, source.tensor
    report.compare(
        "slice", lambda: storage.slice(16, 256), {"torch": lambda: tensor[16:272]}, target=2.5
    )


def cloning(report):
    """Tell the backend's share of a mid-sized clone from the core's."""
    source, backend = weights(MIB), CpuBackend()
    target, origin = backend.allocate(0, MIB), backend.allocate(0, MIB)
    origin.write(0, source.array.data.cast("B"), None)
    jobs = {
        "clone 1 MiB, the whole call": source.storage.clone,
        "clone 1 MiB, the backend's copy alone": lambda: target.copy_from(0, origin, 0, MIB, None),
    }
    peers = {"NumPy": source.array.copy, "torch": source.tensor.clone}
    timings = measure(jobs | peers)
    for work in jobs:
        report.ratio(work, timings[work], {name: timings[name] for name in peers})
    target.free()
    origin.free()


def first_use(report):
    programs = ["import storage_core; storage_core.empty(1024)", "import numpy"]
    rounds = [[time_in_new_interpreter(program) for program in programs] for _ in range(9)]
    ours, numpy = map(Timing.of, zip(*rounds, strict=True))
    report.ratio("import and a first allocation", ours, {"import numpy": numpy}, target=0.5)


def time_in_new_interpreter(program):
    """Time `program` alone: the interpreter's own start would pull any ratio towards 1."""
    timed = f"from time import perf_counter as now; start = now(); {program}; print(now() - start)"
    return float(subprocess.check_output([sys.executable, "-c", timed]))


def crowding(report):
    few, many = time_allocation_among(1_000), time_allocation_among(1_000_000)
    report.figure(
        "allocation with 1,000,000 alive, over 1,000",
        many.median / few.median,
        "x",
        at_most=1.5,
        detail=f"{many} against {few}, one after the other",
    )


def time_allocation_among(count):
    _alive = [sc.empty(16) for _ in range(count)]
    return measure({"ours": allocate}, rounds=25)["ours"]
