"""Allocations of mixed sizes: their speed, how well the pool serves them, and their overhead."""

import math
import random

import torch

import storage_core as sc
from benchmarks.harness import MIB
from tests.support.processes import run_python

STEPS, ALIVE = 20_000, 96
SMALLEST, LARGEST = 512, 8 * MIB


def make_trace(steps=STEPS):
    """List allocations as a log-uniform size, and which of the live ones it replaces."""
    generator = random.Random(0)
    low, high = math.log(SMALLEST), math.log(LARGEST)
    return [
        (round(math.exp(generator.uniform(low, high))), generator.randrange(ALIVE))
        for _ in range(steps)
    ]


def replay(trace, empty, dtype):
    alive = [None] * ALIVE
    for nbytes, slot in trace:
        alive[slot] = empty(nbytes, dtype=dtype)


def pool_figures(trace):
    """Replay on an empty pool, and give the share of misses and the most reserved over the peak."""
    sc.empty_cache("cpu")
    sc.reset_peak("cpu")
    before, reserved = sc.memory_stats("cpu"), []

    def watched_empty(nbytes, dtype):
        storage = sc.empty(nbytes, dtype)
        reserved.append(sc.memory_stats("cpu").reserved_bytes)
        return storage

    replay(trace, watched_empty, "uint8")
    after = sc.memory_stats("cpu")
    most = max(*reserved, after.reserved_bytes) - before.allocated_bytes
    peak = after.peak_bytes - before.allocated_bytes
    return (after.misses - before.misses) / len(trace), most / peak


def overhead_per_storage(nbytes, count=200_000):
    """Give the resident bytes that a live Storage costs beyond its own, rounding included.

    A new interpreter has no freed memory in which the growth could hide.
    """
    program = f"""
        import psutil
        import storage_core as sc

        process, alive = psutil.Process(), [None] * {count}
        first = sc.zeros({nbytes}, "uint8")
        before = process.memory_info().rss
        for index in range({count}):
            alive[index] = sc.zeros({nbytes}, "uint8")
        print((process.memory_info().rss - before) / {count} - {nbytes})
    """
    return float(run_python(program).stdout)


def run(report):
    report.section("Allocations of mixed sizes on cpu")
    trace = make_trace()
    report.compare(
        f"{STEPS:,} of 512 B to 8 MiB, {ALIVE} alive",
        lambda: replay(trace, sc.empty, "uint8"),
        {"torch": lambda: replay(trace, torch.empty, torch.uint8)},
        target=1,
    )
    misses, reserved = pool_figures(trace)
    report.figure("their misses, from an empty pool", 100 * misses, "%", at_most=5)
    report.figure("the most reserved, over the peak", reserved, "x", at_most=2)
    for nbytes in (64, 512):
        overhead = overhead_per_storage(nbytes) / 1000
        report.figure(
            f"host memory beyond a live Storage's {nbytes} B", overhead, "KB", at_most=0.6
        )
