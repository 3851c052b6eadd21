"""Transfers, clone, allocation and loading on a GPU, against the bare driver, torch and CuPy.

On the simulator this is a rehearsal: each call runs once, on little data, and nothing is timed.
"""

import contextlib
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors.torch
import torch
from storage_core_gpu.runtime import cupy_api

import storage_core as sc
from tests.benchmarks.harness import GIB, MIB, format_bytes
from tests.support.cuda_simulator import Simulator
from tests.support.parts import SMOLLM

# The weights of each of SmolLM2-135M's 30 layers, and those outside them.
LAYER = [(576,)] * 2 + [(192, 576)] * 2 + [(576, 576)] * 2 + [(1536, 576)] * 2 + [(576, 1536)]
OUTSIDE = [(49152, 576), (576,)]


class Gpu:
    """Where the races are run."""

    torch_device = "cuda"
    large, huge = 256 * MIB, GIB
    shapes = LAYER * 30 + OUTSIDE

    def __init__(self, report):
        self.runtime = cupy_api.load().runtime
        self.compare = report.compare

    def arrays(self):
        import cupy

        return cupy

    def checkpoint(self):
        """Return the path of SmolLM2's weights if they are on this machine. Never downloads."""
        with contextlib.suppress(ImportError):
            from huggingface_hub import try_to_load_from_cache

            if isinstance(path := try_to_load_from_cache(SMOLLM, "model.safetensors"), str):
                return path
        return None

    def finished(self, call):
        """Make `call` end with the same wait, whoever's it is."""

        def complete():
            result = call()
            self.runtime.deviceSynchronize()
            return result

        return complete


class Rehearsal(Gpu):
    """The peers cannot use the simulator, so theirs is the host."""

    torch_device = "cpu"
    large, huge = MIB, 17 * MIB
    shapes = LAYER

    def __init__(self, report):
        super().__init__(report)
        self.compare, self._note = self._run_once, report.note

    def arrays(self):
        return np

    def checkpoint(self):
        return None

    def _run_once(self, work, ours, peers, *, target, cold=None):
        for call in filter(None, (cold, ours, *peers.values())):
            call()
        self._note(f"{work}: rehearsed, not measured. On a GPU the target is {target:g}x")


def run(report):
    simulated = isinstance(cupy_api.load(), Simulator)
    gpu = (Rehearsal if simulated else Gpu)(report)
    name = gpu.runtime.getDeviceProperties(0)["name"].decode()
    report.section(f"Rehearsal on the {name}, which is no GPU" if simulated else f"CUDA on {name}")
    for race in (pinned_transfers, pageable_upload, clone, allocation):
        race(gpu)
        sc.empty_cache()
    loading(gpu, report)


def pinned_transfers(gpu):
    host = sc.full(gpu.large, 1, "uint8", pinned_for="cuda")
    resident = sc.zeros(gpu.large, "uint8", "cuda")
    with resident.native(write=True) as view:
        there = view.buffer + view.byte_offset
    here, runtime = host.numpy().ctypes.data, gpu.runtime

    def bare(target, source, kind):
        copy = gpu.finished(lambda: runtime.memcpyAsync(target, source, gpu.large, kind, 0))
        return {"cudaMemcpyAsync": copy}

    gpu.compare(
        f"upload {format_bytes(gpu.large)}, pinned",
        gpu.finished(lambda: resident.copy_from(host)),
        bare(there, here, runtime.memcpyHostToDevice),
        target=0.95,
    )
    gpu.compare(
        f"download {format_bytes(gpu.large)}, pinned",
        gpu.finished(lambda: host.copy_from(resident)),
        bare(here, there, runtime.memcpyDeviceToHost),
        target=0.95,
    )


def pageable_upload(gpu):
    host = sc.full(gpu.huge, 1, "uint8")
    tensor = torch.from_dlpack(host)
    gpu.compare(
        f"upload {format_bytes(gpu.huge)}, pageable",
        gpu.finished(lambda: host.to("cuda")),
        {"torch": gpu.finished(lambda: tensor.to(gpu.torch_device))},
        target=1.5,
        cold=sc.empty_cache,
    )


def clone(gpu):
    resident = sc.full(gpu.huge, 1, "uint8", "cuda")
    tensor = torch.ones(gpu.huge, dtype=torch.uint8, device=gpu.torch_device)
    gpu.compare(
        f"clone {format_bytes(gpu.huge)} on the device",
        gpu.finished(resident.clone),
        {"torch": gpu.finished(tensor.clone)},
        target=0.95,
        cold=sc.empty_cache,
    )


def allocation(gpu):
    arrays = gpu.arrays()
    gpu.compare(
        "allocate and free 4 KiB on CUDA",
        lambda: sc.empty(1024, "float32", "cuda"),
        {"cupy.empty": lambda: arrays.empty(1024, "float32")},
        target=1,
    )


def loading(gpu, report):
    with tempfile.TemporaryDirectory() as folder:
        path, what = gpu.checkpoint(), "SmolLM2"
        if path is None:
            path, what = generate(Path(folder, "model.safetensors"), gpu.shapes), "a generated file"
            report.note(
                f"SmolLM2 itself is not loaded. In its place: {len(gpu.shapes)} random bfloat16 "
                f"tensors of its shapes, {Path(path).stat().st_size / MIB:.0f} MiB."
            )

        def theirs():
            return safetensors.torch.load_file(path, device=gpu.torch_device)

        ours = sc.load(path, "cuda")
        for name, tensor in theirs().items():
            assert ours.pop(name).tobytes() == tensor.cpu().view(torch.uint8).numpy().tobytes()
        gpu.compare(
            f"load {what} to CUDA",
            gpu.finished(lambda: sc.load(path, "cuda")),
            {"safetensors": gpu.finished(theirs)},
            target=3,
            cold=sc.empty_cache,
        )


def generate(path, shapes):
    values = np.random.default_rng(0).standard_normal(2**16).astype(ml_dtypes.bfloat16)
    arrays = [np.resize(values, shape) for shape in shapes]
    sc.save(path, {f"weight.{number}": array for number, array in enumerate(arrays)})
    return str(path)
