"""Every pair of the dtypes that models use, converted on the host.

torch is handed a target whose pages it has touched, and our pool is warm, so neither side faults.
"""

import statistics
from itertools import permutations

import numpy as np
import torch

import storage_core as sc
from benchmarks.harness import MIB, measure
from benchmarks.operands import Operand

COUNT = 8 * MIB
DTYPES = [
    *("uint8", "int8", "int32", "int64"),
    *("float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32", "float64"),
]


def run(report):
    report.section("Conversions of 8 Mi elements on cpu")
    ratios = {pair: race(report, *pair) for pair in permutations(DTYPES, 2)}
    slowest = min(ratios, key=ratios.get)
    mean = statistics.geometric_mean(ratios.values())
    report.figure(f"all {len(ratios)} conversions, geometric mean", mean, "x", at_least=1.5)
    report.figure(
        "the slowest conversion", ratios[slowest], "x", at_least=0.9, detail=" to ".join(slowest)
    )


def race(report, source_dtype, dtype):
    # Every dtype here can hold these values, so every result is specified.
    values = np.resize(np.random.default_rng(0).uniform(0, 100, 2**16), COUNT)
    source = Operand.of(sc.asstorage(values).to(dtype=source_dtype))
    target = torch.from_dlpack(sc.full(COUNT, 1, dtype))
    jobs = {
        "ours": lambda: source.storage.to(dtype=dtype),
        "torch copy_": lambda: target.copy_(source.tensor),
    }
    timings = measure(jobs, rounds=5)
    return report.ratio(f"{source_dtype} to {dtype}", timings.pop("ours"), timings)
