"""Data larger than memory: the bound on the process, lazy weights, and the disk."""

import os
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import storage_core as sc
from benchmarks.harness import MIB, Job, measure
from benchmarks.operands import OPENCL
from tests.support.parts import SMOLLM, need_checkpoint, need_model_folder
from tests.support.processes import ROOT, run_python

PEAK = """
import ctypes, re
from pathlib import Path
import storage_core as sc

def status(field, file="status"):
    return int(re.search(field + r":\\s*(\\d+)", Path("/proc/self", file).read_text())[1])

device = {device!r}
{prepare}
sc.empty_cache()
ctypes.CDLL(None).malloc_trim(0)  # Or the work could grow unseen, into memory that was freed.
Path("/proc/self/clear_refs").write_text("5")
before, written = status("VmRSS"), status("wchar", "io")
sc.set_limit(device, {device_limit}, spill=True)
sc.set_limit("cpu", {host_limit}, spill=True)
{work}
print((status("VmHWM") - before) * 1024, status("wchar", "io") - written)
"""
WARM_UP = "sc.full(1 << 20, 1, device=device).tolist(), sc.load"
WRITTEN = """
layers = [sc.full((1 + n % 7) << 20, n % 251, "uint8", device) for n in range({count})]
for layer in layers * 2:
    layer[:1].fill(0)
assert all(layer[-1:].tolist() == [n % 251] for n, layer in enumerate(layers))
"""
ENGINE = """
from generate.chat import Chat
def reply():
    chat = Chat({folder!r}, device, 256)
    return list(chat.reply("What is the capital of France?", 16))
sc.set_limit(device, {limit}, spill=True)
expected = reply()  # This also builds the kernels.
"""


def run(report):
    path = need_checkpoint(SMOLLM)
    report.section("Peak resident memory beyond the limits, with ten times their data")
    for device, limits in (("cpu", 64 * MIB), (OPENCL, 128 * MIB)):
        work = WRITTEN.format(count=10 * limits // (4 * MIB))
        peak, _ = peak_of(device, WARM_UP, work, 64 * MIB, 64 * MIB)
        report.figure(f"written data on {device}", (peak - limits) / MIB, "MiB", at_most=64)
    third = os.path.getsize(path) // 3
    prepare = ENGINE.format(folder=str(need_model_folder(SMOLLM)), limit=third)
    work = "assert reply() == expected"
    peak, written = peak_of(OPENCL, prepare, work, third, 32 * MIB)
    _, anyway = peak_of(OPENCL, prepare, work, None, None)  # A driver writes as it builds kernels.
    report.figure("the example engine, on a third", (peak - third) / MIB - 32, "MiB", at_most=64)
    report.figure(
        "what the limits make it write to files", (written - anyway) / MIB, "MiB", at_most=1
    )

    report.section("Lazy tensors and the disk")
    try:
        lazy_loop(report, path)
        to_disk_and_back(report)
    finally:
        sc.set_limit("cpu", None)
    lazy_load(report)


def peak_of(device, prepare, work, device_limit, host_limit):
    program = PEAK.format(**locals())
    result = run_python(program, path=[ROOT / "docs/examples"], timeout=600)
    return map(int, result.stdout.split())


def lazy_loop(report, path):
    weights = [w for name, w in sc.load(path, lazy=True).items() if ".layers." in name]
    sc.empty_cache()
    room = sc.memory_stats("cpu").allocated_bytes + sum(w.nbytes for w in weights) // 3
    sc.set_limit("cpu", room, spill=True)

    def one_pass():
        missing = []
        for weight in weights:
            missing.append(weight.is_spilled * weight.nbytes)
            with weight.reading():
                pass
        return missing

    missing = [one_pass() for _ in range(6)][-1]
    starts = np.cumsum([0, *[weight.nbytes for weight in weights]]).tolist()
    buffer = memoryview(np.ones(max(missing), np.uint8))
    with open(path, "rb") as file:

        def plain_reads():
            for start, nbytes in zip(starts, missing, strict=False):
                if nbytes:
                    os.preadv(file.fileno(), [buffer[:nbytes]], start)

        work = "a pass over lazy weights, a third of which fit"
        report.compare(work, one_pass, {"preadv of the missing bytes": plain_reads}, target=0.7)


def to_disk_and_back(report):
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        sc.set_limit("cpu", None, spill=True, spill_dir=folder)
        layers = [sc.full(4 * MIB, 1, "uint8") for _ in range(64)]
        arrays = [np.ones(4 * MIB, np.uint8) for _ in layers]

        def ours():
            sc.spill(layers)
            with sc.native(write=layers):  # It counts as a write, so the next spill writes again.
                pass

        def plain():
            with tempfile.TemporaryFile(buffering=0, dir=folder) as file:
                for array in arrays:
                    file.write(array)
                file.seek(0)
                for array in arrays:
                    file.readinto(array)

        report.compare("256 MiB to disk and back", ours, {"write and read": plain}, target=0.8)


def lazy_load(report):
    with tempfile.TemporaryDirectory() as folder:
        files = {count: Path(folder, str(count)) for count in (10_000, 100_000)}
        for count, file in files.items():
            sc.save(file, dict.fromkeys(map(str, range(count)), sc.zeros(4)))
        jobs = {n: Job(partial(sc.load, f, lazy=True), collects=True) for n, f in files.items()}
        few, many = measure(jobs, rounds=5).values()
    work = "a lazy load of 100,000 tensors, over 10,000"
    report.figure(work, many.median / few.median, "x", at_most=13, detail=f"{few}, then {many}")
