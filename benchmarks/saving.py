"""Saving 512 MiB of torch tensors, against safetensors, torch's DCP and s3fs."""

import contextlib
import io
import os
import shutil
import tempfile
import warnings
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import storage_core as sc
from benchmarks.harness import MIB, Job
from storage_core import _cli as cli
from tests.checkpoint.seaweedfs import serving_s3
from tests.support.processes import run_python

# The kernel's peak of resident memory also sees what bypasses our pools.
HOST_MEMORY = """
import contextlib, io, re
from pathlib import Path
import numpy as np, s3fs, storage_core as sc
from storage_core import _cli as cli

def resident(field):
    return int(re.search(field + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) * 1024

# Each tensor is written out, though they share their memory.
block = np.ones((2048, 2048), np.float32)
state = {{str(n): block.T if n % 2 else block for n in range(32 * {copies})}}
sc.empty(1)
Path("/proc/self/clear_refs").write_text("5")
before = resident("VmRSS")
with contextlib.redirect_stdout(io.StringIO()):
    assert not {work}
print(resident("VmHWM") - before)
"""


def model():
    """Return 16 layers of 32 MiB, with the small tensors that lie between the large ones."""
    shapes = {f"attention.{name}": (1024, 1024) for name in "qkvo"}
    shapes |= {"up": (2048, 1024), "down": (1024, 2048), "norm": (1024,), "bias": (1024,)}
    return {f"{n}.{name}": torch.rand(shape) for n in range(16) for name, shape in shapes.items()}


def run(report):
    state = model()
    report.section("Saving 512 MiB of torch tensors")
    for race in (durable, stall, to_s3, converting):
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # DCP says that it runs in one process.
            race(report, state, Path(folder))
        sc.empty_cache()


def durable(report, state, folder):
    def theirs():
        safetensors.torch.save_file(state, folder / "theirs")
        with open(folder / "theirs", "rb") as file:
            os.fsync(file.fileno())

    peers = {"save_file and fsync": theirs}
    report.compare("a durable save", lambda: sc.save(folder / "ours", state), peers, target=1)
    for copies in (1, 10):
        work = f"sc.save({str(folder / 'ours')!r}, state)"
        host_memory(report, "memory of a save", work, copies, 64)


def stall(report, state, folder):
    futures = []

    def finish():
        while futures:
            futures.pop().result()

    def ours():
        futures.append(sc.save(folder / "ours", state, background=True))

    def theirs():
        futures.append(dcp.async_save(state, checkpoint_id=folder / "theirs"))

    report.compare(
        "the stall of a save in the background",
        Job(ours, setup=finish),
        {"DCP's async_save": Job(theirs, setup=finish)},
        target=1.5,
    )
    finish()


def to_s3(report, state, folder):
    weed = shutil.which("weed", path=os.environ.get("PROGRAMS", ".nox/programs/bin"))
    if not weed:
        report.note("S3 is left out: it needs the SeaweedFS that `nox -s checkpoints` installs.")
        return

    def ours():
        sc.save("s3://models/ours", state, storage_options=options)

    def theirs():
        safetensors.torch.save_file(state, folder / "file")
        system.put(str(folder / "file"), "models/theirs")

    with serving_s3(os.path.abspath(weed), folder) as (system, options):
        peers = {"save_file, then s3fs's put": theirs}
        report.compare("a save to S3 on loopback", ours, peers, target=1.2, rounds=3)
        for copies in (1, 10):
            work = f"sc.save('s3://models/ours', state, storage_options={options!r})"
            host_memory(report, "memory of a save to S3", work, copies, 256)


def converting(report, state, folder):
    source, words = folder / "dcp", ["convert", str(folder / "dcp"), str(folder / "ours")]

    def ours():
        with contextlib.redirect_stdout(io.StringIO()):
            assert cli.main(words) == 0

    dcp.save(state, checkpoint_id=source)
    peers = {"dcp_to_torch_save": lambda: dcp_to_torch_save(source, folder / "theirs")}
    report.compare("convert a DCP folder", ours, peers, target=2, rounds=5)
    for copies in (1, 10):
        larger = {f"{n}.{name}": tensor for n in range(copies) for name, tensor in state.items()}
        dcp.save(larger, checkpoint_id=source)
        host_memory(report, "memory of convert", f"cli.main({words!r})", copies, 128)


def host_memory(report, title, work, copies, most):
    output = run_python(HOST_MEMORY.format(work=work, copies=copies), timeout=600).stdout
    report.figure(f"{title}, {copies}x", int(output) / MIB, "MiB", at_most=most)
