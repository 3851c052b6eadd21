"""Copies, conversions and uploads at every size from 64 B to 1 GiB.

Each is raced against peers that allocate their result and against one that is handed its target.
The first ratio holds the gain of our pool and of our kernels; the second, of the kernels alone.
"""

from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import pyopencl as cl
import pyopencl.array

import storage_core as sc
from benchmarks.harness import KIB, MIB, Job, format_bytes, measure
from benchmarks.operands import opencl_queue, target_for, upload, weights

SIZES = [64 * 4**power for power in range(13)]


@dataclass(frozen=True)
class Race:
    """The contenders at one size. Without `ours_in_place`, our warm pool stands in for it."""

    ours: Callable
    allocating: dict[str, Callable]
    preallocated: dict[str, Callable]
    ours_in_place: Callable | None = None
    target: float | None = None
    in_place_target: float | None = None
    torch_target: float | None = None


def run(report):
    """Return, for each kind of work and each size, the ratios that the chart draws."""
    works = {"clone": cloning, "float32 to bfloat16": converting, "OpenCL upload": uploading}
    ratios = {}
    for work, race_at in works.items():
        report.section(f"Sweep: {work}")
        ratios[work] = {size: hold(report, work, size, race_at(size)) for size in SIZES}
    return ratios


def hold(report, work, size, race):
    jobs = {"warm": race.ours, "cold": Job(race.ours, setup=sc.empty_cache)}
    if race.ours_in_place:
        jobs["in place"] = race.ours_in_place
    timings = measure(jobs | race.allocating | race.preallocated, rounds=5)
    allocating = {name: timings[name] for name in race.allocating}
    preallocated = {name: timings[name] for name in race.preallocated}
    warm, cold = timings["warm"], timings["cold"]
    in_place = timings.get("in place", warm)

    row = f"{work} {format_bytes(size)}"
    if race.torch_target is not None:
        alone = {"torch": timings["torch"]}
        report.ratio(f"{row}, against torch alone", warm, alone, target=race.torch_target)
    return {
        "warm": report.ratio(row, warm, allocating, target=race.target),
        "cold": report.ratio(f"{row}, cold", cold, allocating),
        "preallocated": report.ratio(
            f"{row}, preallocated", in_place, preallocated, target=race.in_place_target
        ),
    }


def cloning(size):
    source = weights(size)
    target = target_for(source)
    return Race(
        ours=source.storage.clone,
        allocating={"NumPy": source.array.copy, "torch": source.tensor.clone},
        preallocated={"torch copy_": lambda: target.tensor.copy_(source.tensor)},
        ours_in_place=lambda: target.storage.copy_from(source.storage),
        target=1 if size >= MIB else None,
        torch_target=1 if 4 * KIB <= size < MIB else None,
        in_place_target=1 if size >= 16 * MIB else None,
    )


def converting(size):
    source = weights(size)
    target = target_for(source, "bfloat16")
    return Race(
        ours=lambda: source.storage.to(dtype=ml_dtypes.bfloat16),
        allocating={
            "ml_dtypes": lambda: source.array.astype(ml_dtypes.bfloat16),
            "torch": source.tensor.bfloat16,
        },
        preallocated={"torch copy_": lambda: target.tensor.copy_(source.tensor)},
        in_place_target=1 if size >= 16 * MIB else None,
    )


def uploading(size):
    source = weights(size)
    queue = opencl_queue()
    buffer = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, size)
    return Race(
        ours=lambda: upload(source.storage),
        allocating={"PyOpenCL to_device": lambda: cl.array.to_device(queue, source.array)},
        preallocated={"enqueue_copy": lambda: cl.enqueue_copy(queue, buffer, source.array).wait()},
    )
