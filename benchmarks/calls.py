"""Fifteen everyday calls on 4 KiB, where the time is all overhead, against torch's."""

import json
import os
import statistics
import subprocess
import sys

import numpy as np
import torch

import storage_core as sc
from benchmarks.harness import KIB, measure
from benchmarks.operands import target_for, weights
from tests.support.processes import ROOT

ELEMENTS = 4 * KIB // 4


def pairs():
    """Map each call's name to our way and torch's. Both are lambdas, so both pay for one."""
    source = weights(4 * KIB)
    target = target_for(source)
    storage, flat, array = source.storage, source.tensor, source.array.copy()
    our_target, their_target = target.storage, target.tensor
    ours, theirs = sc.Tensor(storage, (32, 32)), flat.reshape(32, 32)
    our_transpose, their_transpose = ours.T, theirs.T
    return {
        "empty": (lambda: sc.empty(ELEMENTS), lambda: torch.empty(ELEMENTS)),
        "zeros": (lambda: sc.zeros(ELEMENTS), lambda: torch.zeros(ELEMENTS)),
        "Storage.clone": (lambda: storage.clone(), lambda: flat.clone()),
        "Tensor.clone": (lambda: ours.clone(), lambda: theirs.clone()),
        "copy_from": (lambda: our_target.copy_from(storage), lambda: their_target.copy_(flat)),
        "fill": (lambda: our_target.fill(1.5), lambda: their_target.fill_(1.5)),
        "to(dtype=)": (lambda: storage.to(dtype="float16"), lambda: flat.to(dtype=torch.float16)),
        "indexing": (lambda: ours[1:9, 2], lambda: theirs[1:9, 2]),
        "reshape": (lambda: ours.reshape(16, 64), lambda: theirs.reshape(16, 64)),
        "permute": (lambda: ours.permute(1, 0), lambda: theirs.permute(1, 0)),
        "contiguous": (lambda: our_transpose.contiguous(), lambda: their_transpose.contiguous()),
        "astensor of an ndarray": (lambda: sc.astensor(array), lambda: torch.as_tensor(array)),
        "numpy": (lambda: ours.numpy(), lambda: theirs.numpy()),
        "DLPack export": (lambda: np.from_dlpack(ours), lambda: np.from_dlpack(theirs)),
        "DLPack import": (lambda: sc.from_dlpack(array), lambda: torch.from_dlpack(array)),
    }


def time_pairs():
    for name, (ours, theirs) in pairs().items():
        timings = measure({"ours": ours, "torch": theirs})
        yield name, timings["ours"], timings["torch"]


def run(report):
    report.section("Calls on 4 KiB on cpu")
    ratios = {
        name: report.ratio(name, ours, {"torch": theirs}) for name, ours, theirs in time_pairs()
    }
    mean, slowest = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.get)
    report.figure(f"geometric mean of the {len(ratios)} calls", mean, "x", at_least=1.5)
    report.figure("the slowest of them", ratios[slowest], "x", at_least=0.8, detail=slowest)

    ratios = ratios_in_pure_python()
    mean, slowest = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.get)
    detail = f"the slowest is {slowest}, at {ratios[slowest]:.2f}x"
    report.figure("their mean with nothing compiled", mean, "x", at_least=0.4, detail=detail)


def ratios_in_pure_python():
    """Race again in a new interpreter, since the core chooses its modules when it is imported."""
    output = subprocess.check_output(
        [sys.executable, "-m", "benchmarks.calls"],
        cwd=ROOT,
        env={**os.environ, "STORAGE_CORE_PURE_PYTHON": "1"},
    )
    return json.loads(output)


def compiled_modules():
    return [
        name
        for name, module in list(sys.modules.items())
        if name.startswith("storage_core.")
        and str(getattr(module, "__file__", "")).endswith((".so", ".pyd"))
    ]


if __name__ == "__main__":
    results = {name: theirs.median / ours.median for name, ours, theirs in time_pairs()}
    if compiled := compiled_modules():
        sys.exit(f"This run is for pure Python, but these are compiled: {', '.join(compiled)}")
    print(json.dumps(results))
