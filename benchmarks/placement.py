"""How the cost of a limit that spills grows with the number of allocations."""

import time
from itertools import pairwise

import storage_core as sc
from benchmarks.operands import OPENCL

COUNTS = (400, 4_000, 40_000)
NBYTES = 4096
WORK = ("allocate and fill", "one pass", "memory_stats")


def run(report):
    report.section("Ten times the allocations, of which a third fit")
    seconds = [min(map(seconds_for, [count] * 3), key=sum) for count in COUNTS]
    for count, fewer, more in zip(COUNTS[1:], seconds, seconds[1:], strict=False):
        for work, before, after in zip(WORK, fewer, more, strict=True):
            detail = f"{before * 1e3:.3g} ms, then {after * 1e3:.4g} ms"
            bound = 2 if work == "memory_stats" else 15
            report.figure(f"{work}, {count:,}", after / before, "x", at_most=bound, detail=detail)


def seconds_for(count):
    sc.empty_cache()
    sc.set_limit(OPENCL, count // 3 * NBYTES, spill=True)
    try:
        moments = [time.perf_counter()]
        layers = [sc.full(NBYTES, 1, "uint8", OPENCL) for _ in range(count)]
        sc.synchronize(OPENCL)
        moments.append(time.perf_counter())
        for layer in layers:
            with layer.native(write=False):
                pass
        sc.synchronize(OPENCL)
        moments.append(time.perf_counter())
        for _ in range(1000):
            sc.memory_stats(OPENCL)
        moments.append(time.perf_counter())
    finally:
        sc.set_limit(OPENCL, None)
    return [end - start for start, end in pairwise(moments)]
