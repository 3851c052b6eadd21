"""Loading a real checkpoint from the page cache, against each format's own library."""

import tempfile
import zipfile
from pathlib import Path

import fsspec
import gguf
import ml_dtypes  # noqa: F401  (safetensors.numpy finds bfloat16 by its name)
import numpy as np
import pyopencl.array
import safetensors.numpy
import safetensors.torch
import torch

import storage_core as sc
from benchmarks.harness import MIB, Job
from benchmarks.operands import OPENCL, opencl_queue
from tests.checkpoint.models import write_smollm_gguf
from tests.checkpoint.servers import serving, serving_apart
from tests.checkpoint.writers import bytes_read, write_gguf
from tests.support.parts import SMOLLM, need_checkpoint
from tests.support.processes import run_python

# The kernel's peak of resident memory also sees what bypasses our pools. The OpenCL device's
# memory is resident too where that device is the processor, and then counts as the result.
HOST_MEMORY = """
import re
from pathlib import Path
import fsspec.implementations.http, gguf, huggingface_hub.hf_api, ml_dtypes
import storage_core as sc

def resident(field):
    return int(re.search(field + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) * 1024

device = {device!r}
is_in_host = device == "cpu" or sc.runtime(device).devices[0].host_unified_memory
sc.empty(1, device=device)
before = resident("VmRSS")
tensors = sc.load({source}, device, {dtype!r})
result = sum(tensor.storage.nbytes for tensor in tensors.values())
print(resident("VmHWM") - before - (result if is_in_host else 0))
"""


def run(report):
    path = need_checkpoint(SMOLLM)
    report.section(f"Loading {SMOLLM}")
    for race in (to_cpu, as_float32, to_opencl, by_name, from_url, rows):
        race(report, path)
        sc.empty_cache()
    for race in (tiny_tensors, from_bin, open_gguf):
        with tempfile.TemporaryDirectory() as folder:
            race(report, path, Path(folder, "file"))
        sc.empty_cache()
    report.section("Host memory beyond the result")
    host_memory(report, "hf://", repr(f"hf://{SMOLLM}"))
    for copies in (1, 10):
        with tempfile.TemporaryDirectory() as folder:
            every_host_memory(report, path, Path(folder, "file"), copies)


def to_cpu(report, path):
    # `safetensors.torch.load_file` alone only maps the file, so it races with a clone.
    peers = {
        "numpy": lambda: safetensors.numpy.load_file(path),
        "numpy by pread": lambda: safetensors.numpy.load_file(path, backend="pread"),
        "torch by pread": lambda: safetensors.torch.load_file(path, backend="pread"),
        "torch and clone": lambda: [t.clone() for t in safetensors.torch.load_file(path).values()],
    }
    report.compare("load to cpu", lambda: sc.load(path), peers, target=1.2, cold=sc.empty_cache)


def as_float32(report, path):
    report.compare(
        "load to cpu as float32",
        lambda: sc.load(path, dtype="float32"),
        {"torch": lambda: [t.float() for t in safetensors.torch.load_file(path).values()]},
        target=1.8,
        cold=sc.empty_cache,
    )


def to_opencl(report, path):
    queue = opencl_queue()

    def by_hand():
        arrays = safetensors.numpy.load_file(path).values()
        return [pyopencl.array.to_device(queue, array) for array in arrays]

    report.compare(
        "load to OpenCL",
        lambda: sc.load(path, OPENCL),
        {"numpy and to_device": by_hand},
        target=2.5,
        cold=sc.empty_cache,
    )


def by_name(report, path):
    with sc.Checkpoint(path) as ours, safetensors.safe_open(path, "numpy") as theirs:
        names = list(ours)
        report.compare(
            "each tensor by name",
            lambda: [ours.load(names=[name]) for name in names],
            {"safe_open and get_tensor": lambda: [theirs.get_tensor(name) for name in names]},
            target=1.5,
            cold=sc.empty_cache,
        )


def from_url(report, path):
    with serving_apart(Path(path).parent) as root, tempfile.TemporaryDirectory() as folder:
        url, copy = f"{root}/{Path(path).name}", Path(folder, "copy")

        def download_first():
            fsspec.filesystem("http").get_file(url, copy)
            return sc.load(copy)

        peers = {"fsspec's download, then load": download_first}
        report.compare("load a URL on loopback", lambda: sc.load(url), peers, target=1, rounds=5)


def rows(report, path):
    name = "model.embed_tokens.weight"
    wanted = {"names": name, "slices": {name: np.s_[12288:24576]}}
    before = bytes_read()
    size = sc.load(path, **wanted)[name].storage.nbytes
    report.figure(
        "read beyond a slice of rows", (bytes_read() - before - size) / MIB, "MiB", at_most=1
    )
    with serving(Path(path).parent) as server:
        sc.load(f"{server.url}/{Path(path).name}", **wanted)
    report.figure("the same from a URL", (server.sent - size) / MIB, "MiB", at_most=1)


def tiny_tensors(report, _, file):
    arrays = {f"layer.{n}.weight": np.full((4, 4), n, np.float32) for n in range(50_000)}
    safetensors.numpy.save_file(arrays, file)
    report.compare(
        "50,000 tiny tensors",
        Job(lambda: sc.load(file), collects=True),
        {"numpy": Job(lambda: safetensors.numpy.load_file(file), collects=True)},
        target=1,
        cold=sc.empty_cache,
    )


def from_bin(report, path, file):
    torch.save(safetensors.torch.load_file(path), file)
    peers = {"torch.load": lambda: torch.load(file)}
    report.compare("load a .bin", lambda: sc.load(file), peers, target=1.5, cold=sc.empty_cache)


def open_gguf(report, _, file):
    def ours():
        with sc.Checkpoint(file) as opened:
            return opened.metadata

    write_smollm_gguf(file)
    peers = {"GGUFReader": lambda: gguf.GGUFReader(file)}
    report.compare("open a GGUF with a vocabulary", ours, peers, target=20, rounds=3)


def every_host_memory(report, path, file, copies):
    arrays = {name: tensor.numpy() for name, tensor in sc.load(path, dtype="float16").items()}
    arrays = {f"{n}.{name}": array for n in range(copies) for name, array in arrays.items()}
    local, size = repr(str(file)), f"{copies}x"

    sc.save(file, arrays)
    host_memory(report, f"safetensors, {size}", local)
    host_memory(report, f"safetensors as float32, {size}", local, dtype="float32")
    host_memory(report, f"safetensors to OpenCL, {size}", local, OPENCL)
    host_memory(report, f"an open file, {size}", f"open({local}, 'rb')")
    with serving_apart(file.parent) as root:
        host_memory(report, f"a URL, {size}", repr(f"{root}/{file.name}"))
        host_memory(report, f"a URL to OpenCL, {size}", repr(f"{root}/{file.name}"), OPENCL)

    # Each array gets a storage of its own, so the file is as large as the result.
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    for form, is_zip in (("torch", True), ("legacy torch", False)):
        torch.save(tensors, file, _use_new_zipfile_serialization=is_zip)
        host_memory(report, f"{form}, {size}", local)

    for form, compression in (("npz", zipfile.ZIP_STORED), ("deflated npz", zipfile.ZIP_DEFLATED)):
        # Level 0 is inflated like any other, and takes seconds to write in place of minutes.
        with zipfile.ZipFile(file, "w", compression, compresslevel=0) as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w") as member:
                    np.save(member, array)
        host_memory(report, f"{form}, {size}", local)

    quantized = {
        name: (gguf.quantize(array.astype(np.float32), gguf.GGMLQuantizationType.Q8_0), "Q8_0")
        for name, array in arrays.items()
        if name.startswith("0.")
    }
    write_gguf(file, {name: quantized[f"0.{name.partition('.')[2]}"] for name in arrays})
    host_memory(report, f"GGUF, {size}", local)
    host_memory(report, f"GGUF decoded, {size}", local, dtype="float16")


def host_memory(report, work, source, device="cpu", dtype=None):
    program = HOST_MEMORY.format(source=source, device=device, dtype=dtype)
    report.figure(work, int(run_python(program, timeout=600).stdout) / MIB, "MiB", at_most=128)
