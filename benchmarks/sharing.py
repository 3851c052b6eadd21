"""What it costs in memory to share weights with workers, and to pickle them."""

import multiprocessing
import pickle
import re
import sys
import tracemalloc
from pathlib import Path

import numpy as np

import storage_core as sc
from benchmarks.harness import KIB, MIB

NBYTES = 256 * MIB
TENSORS = 256
WORKERS = 4


def run(report):
    report.section("Sharing and pickling 256 MiB on cpu")
    whole = sc.Tensor(sc.full(NBYTES // 4, 1), (TENSORS, NBYTES // 4 // TENSORS))
    pickling(report, whole)
    if sys.platform == "linux":
        weights = {f"layer{n}": whole[n] for n in range(TENSORS)}
        work = "private memory that four readers add"
        report.figure(work, added_by_readers(sc.to_shared(weights)), "%", at_most=5)
        report.figure(f"{work}, unshared", added_by_readers(weights), "%")


def round_trip(value):
    buffers = []
    return pickle.loads(pickle.dumps(value, 5, buffer_callback=buffers.append), buffers=buffers)


def pickling(report, tensor):
    round_trip(tensor[:1])
    sc.reset_peak("cpu")
    pooled = sc.memory_stats("cpu").allocated_bytes
    tracemalloc.start()
    back = round_trip(tensor)
    peak = tracemalloc.get_traced_memory()[1] + sc.memory_stats("cpu").peak_bytes - pooled
    tracemalloc.stop()
    copied = 0 if np.shares_memory(back.numpy(), tensor.numpy()) else NBYTES
    detail = f"{peak / KIB:.1f} KiB allocated in all"
    report.figure("bytes copied by an out-of-band round trip", copied, at_most=0, detail=detail)
    array = tensor.numpy()
    report.compare(
        "out-of-band round trip", lambda: round_trip(tensor), {"NumPy": lambda: round_trip(array)}
    )


def private_bytes():
    text = Path("/proc/self/smaps_rollup").read_text()
    return KIB * sum(map(int, re.findall(r"Private_(?:Clean|Dirty): +(\d+)", text)))


def read(pipe):
    """Report how much private memory it takes to receive the weights and read all of them."""
    before = private_bytes()
    weights = pipe.recv()
    assert sum(int(tensor.numpy().sum()) for tensor in weights.values()) == NBYTES // 4
    pipe.send(private_bytes() - before)


def added_by_readers(weights):
    """Return the workers' growth in private memory, as a percentage of the weights."""
    context = multiprocessing.get_context("spawn")
    pipes = [context.Pipe() for _ in range(WORKERS)]
    workers = [context.Process(target=read, args=(theirs,)) for _, theirs in pipes]
    for worker, (_, theirs) in zip(workers, pipes, strict=True):
        worker.start()
        theirs.close()
    for ours, _ in pipes:
        ours.send(weights)
    added = sum(ours.recv() for ours, _ in pipes)
    for worker in workers:
        worker.join()
    return 100 * added / NBYTES
