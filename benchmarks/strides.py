"""Making a strided tensor contiguous on the host."""

import math

import numpy as np

import storage_core as sc
from benchmarks.operands import weights


def run(report):
    report.section("contiguous() of float32 on cpu")
    gather(report, "transposed 4096x4096", (4096, 4096), axes=(1, 0), target=4)
    gather(report, "NCHW to NHWC, 32x64x56x56", (32, 64, 56, 56), axes=(0, 2, 3, 1), target=1)
    gather(report, "NCHW to NHWC, 64x3x224x224", (64, 3, 224, 224), axes=(0, 2, 3, 1), target=1)
    gather(report, "[::2, ::2] of 4096x4096", (4096, 4096), axes=(0, 1), step=2, target=1)


def gather(report, work, shape, *, axes, step=1, target):
    source = weights(4 * math.prod(shape))
    index = (slice(None, None, step),) * len(shape)
    ours = sc.Tensor(source.storage, shape).permute(*axes)[index]
    array = source.array.reshape(shape).transpose(axes)[index]
    tensor = source.tensor.reshape(shape).permute(axes)[index]
    report.compare(
        work,
        ours.contiguous,
        {"NumPy": lambda: np.ascontiguousarray(array), "torch": tensor.contiguous},
        target=target,
        cold=sc.empty_cache,
    )
