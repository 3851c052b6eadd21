"""Loading a real checkpoint from the page cache, against the safetensors package."""

import tempfile
from pathlib import Path

import ml_dtypes  # noqa: F401  (safetensors.numpy finds bfloat16 by its name)
import pyopencl.array
import safetensors.numpy
import safetensors.torch

import storage_core as sc
from tests.benchmarks.harness import MIB
from tests.benchmarks.operands import OPENCL, opencl_queue
from tests.support.parts import SMOLLM, need_checkpoint
from tests.support.processes import run_python

# The kernel's peak of resident memory also sees what bypasses our pools. The OpenCL device's
# memory is resident too where that device is the processor, and then counts as the result.
HOST_MEMORY = """
import re
from pathlib import Path
import ml_dtypes
import storage_core as sc

def resident(field):
    return int(re.search(field + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) * 1024

device = {device!r}
is_in_host = device == "cpu" or sc.runtime(device).devices[0].host_unified_memory
sc.empty(1, device=device)
before = resident("VmRSS")
tensors = sc.load({path!r}, device, {dtype!r})
result = sum(tensor.storage.nbytes for tensor in tensors.values())
print(resident("VmHWM") - before - (result if is_in_host else 0))
"""


def run(report):
    path = need_checkpoint(SMOLLM)
    report.section(f"Loading {SMOLLM}")
    for race in (to_cpu, as_float32, to_opencl):
        race(report, path)
        sc.empty_cache()
    host_memory(report, path, "this file")
    with tempfile.TemporaryDirectory() as folder:
        tensors, large = sc.load(path, mmap=True), Path(folder, "large.safetensors")
        sc.save(large, {f"{n}.{name}": tensors[name] for n in range(10) for name in tensors})
        host_memory(report, large, "10x the file")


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
        target=2,
        cold=sc.empty_cache,
    )


def host_memory(report, path, which):
    for device, dtype in (("cpu", None), ("cpu", "float32"), (OPENCL, None)):
        program = HOST_MEMORY.format(path=str(path), device=device, dtype=dtype)
        extra = int(run_python(program).stdout) / MIB
        work = f"extra host memory, {which}, {dtype or device}"
        report.figure(work, extra, "MiB", at_most=128)
