"""Writes of 64 MiB into a strided view on the host, by the plugin's own `copy_strided`."""

import math

import numpy as np
import torch
from storage_core_cpu import CpuBackend

from storage_core.backend import StridedCopy

# A shape of float32, the target's strides and the source's.
LAYOUTS = {
    "half of each row": ((4096, 4096), (8192, 1), (4096, 1)),
    "rows of 64": ((2**18, 64), (128, 1), (64, 1)),
    "every other element": ((2**24,), (2,), (1,)),
    "a transposed view": ((4096, 4096), (1, 4096), (4096, 1)),
    "half of each row, from one value": ((4096, 4096), (8192, 1), (0, 0)),
}


def run(report):
    report.section("Strided writes of 64 MiB on cpu")
    for work, layout in LAYOUTS.items():
        race(report, f"write to {work}", *layout)


def race(report, work, shape, strides, source_strides):
    backend = CpuBackend()
    copy = backend.capability(0, StridedCopy).copy_strided
    target, source = (backend.allocate(0, size * math.prod(shape)) for size in (8, 4))
    to, origin = (torch.from_numpy(np.frombuffer(b, np.float32)).fill_(1) for b in (target, source))
    to, origin = to.as_strided(shape, strides), origin.as_strided(shape, source_strides)
    report.compare(
        work,
        lambda: copy(target, 0, strides, source, 0, source_strides, 4, shape, None),
        {"torch copy_": lambda: to.copy_(origin)},
        target=1,
    )
