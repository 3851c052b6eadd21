"""Writes of 64 MiB into a strided view on the host."""

import math

import storage_core as sc
from benchmarks.operands import weights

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
    target, source = (weights(size * math.prod(shape)) for size in (8, 4))
    ours, theirs = (
        sc.Tensor(target.storage, shape, strides),
        target.tensor.as_strided(shape, strides),
    )
    our_source = sc.Tensor(source.storage, shape, source_strides)
    their_source = source.tensor.as_strided(shape, source_strides)

    ours.copy_from(our_source)
    assert theirs.equal(their_source), "the two sides did not do the same work"
    report.compare(
        work,
        lambda: ours.copy_from(our_source),
        {"torch copy_": lambda: theirs.copy_(their_source)},
        target=1,
    )
