"""Large copies and conversions on the host, into new memory."""

import ml_dtypes
import numpy as np

import storage_core as sc
from benchmarks.harness import MIB
from benchmarks.operands import weights


def run(report):
    report.section("Copies and conversions of 256 MiB on cpu")
    source = weights(256 * MIB)
    report.compare(
        "clone",
        source.storage.clone,
        {"NumPy": source.array.copy, "torch": source.tensor.clone},
        target=2.5,
        cold=sc.empty_cache,
        cold_target=1,
    )
    report.compare(
        "float32 to float16",
        lambda: source.storage.to(dtype="float16"),
        {"NumPy": lambda: source.array.astype(np.float16), "torch": source.tensor.half},
        target=3,
        cold=sc.empty_cache,
    )
    report.compare(
        "float32 to bfloat16",
        lambda: source.storage.to(dtype="bfloat16"),
        {
            "ml_dtypes": lambda: source.array.astype(ml_dtypes.bfloat16),
            "torch": source.tensor.bfloat16,
        },
        target=3,
        cold=sc.empty_cache,
    )
