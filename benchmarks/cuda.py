"""Transfers, kernels, allocation and loading on a GPU, against the bare driver, torch and CuPy.

On the simulator this is a rehearsal: each call runs once, on little data, and nothing is timed.
"""

import contextlib
import itertools
import tempfile
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors.torch
import torch
from storage_core_gpu.plans import DTYPES
from storage_core_gpu.runtime import cupy_api

import storage_core as sc
from benchmarks.harness import GIB, KIB, MIB, format_bytes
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
    side, pages, model = 8192, 2048, 4 * GIB
    # Floats come first, since a run that is cut short should have the pairs that models use.
    dtypes = sorted(DTYPES, key=lambda name: ("float" not in name, name.endswith(("uz", "nu"))))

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
    side, pages, model = 64, 8, MIB
    dtypes = ("bfloat16", "float32")

    def __init__(self, report):
        super().__init__(report)
        self.compare, self._note = self._run_once, report.note

    def arrays(self):
        return np

    def checkpoint(self):
        return None

    def _run_once(self, work, ours, peers, *, target, cold=None, rounds=None):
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
    for race in (transposition, cache_write, page_put, spilling, conversions):
        race(gpu)
        sc.empty_cache()


def address_of(resident):
    with resident.native(write=True) as view:
        return view.buffer + view.byte_offset


def pinned_transfers(gpu):
    host = sc.full(gpu.large, 1, "uint8", pinned_for="cuda")
    resident = sc.zeros(gpu.large, "uint8", "cuda")
    there, here, runtime = address_of(resident), host.numpy().ctypes.data, gpu.runtime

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


def transposition(gpu):
    matrix = sc.full((gpu.side, gpu.side), 1, "float32", "cuda")
    tensor = torch.ones(matrix.shape, device=gpu.torch_device)
    gpu.compare(
        f"transpose {gpu.side} by {gpu.side} float32",
        gpu.finished(matrix.T.contiguous),
        {"torch": gpu.finished(tensor.T.contiguous)},
        target=1.5,
    )


def cache_write(gpu):
    def write(cache, key):
        def call():
            cache[:, 7] = key

        return gpu.finished(call)

    shapes = (8, 512, 64), (8, 64)
    gpu.compare(
        "cache[:, 7] = key on (8, 512, 64) float32",
        write(*(sc.zeros(shape, "float32", "cuda") for shape in shapes)),
        {"torch": write(*(torch.zeros(shape, device=gpu.torch_device) for shape in shapes))},
        target=1,
    )


def page_put(gpu):
    page, runtime = 8 * KIB, gpu.runtime
    cache = sc.zeros((4 * gpu.pages, page), "uint8", "cuda")
    host = sc.full((gpu.pages, page), 1, "uint8", pinned_for="cuda")
    indices = np.random.default_rng(0).permutation(len(cache))[: gpu.pages]
    there, here = address_of(cache), host.numpy().ctypes.data
    ends = [(there + index * page, here + i * page) for i, index in enumerate(indices.tolist())]

    def loop():
        for target, source in ends:
            runtime.memcpyAsync(target, source, page, runtime.memcpyHostToDevice, 0)

    gpu.compare(
        f"put {gpu.pages} pages of 8 KiB from pinned memory",
        gpu.finished(lambda: cache.put(indices, host, 0)),
        {"a loop of cudaMemcpyAsync": gpu.finished(loop)},
        target=5,
    )


def spilling(gpu):
    layers = [sc.zeros(gpu.model // 16, "uint8", "cuda") for _ in range(16)]
    host = sc.zeros(gpu.model, "uint8", pinned_for="cuda")
    resident, runtime = sc.zeros(gpu.model, "uint8", "cuda"), gpu.runtime
    there, here = address_of(resident), host.numpy().ctypes.data

    def ours():
        for layer in layers:
            layer[:1].fill(1)  # Bytes that were not written would not be downloaded again.
        sc.spill(layers)
        sc.prefetch(layers)

    def bare():
        runtime.memcpyAsync(here, there, gpu.model, runtime.memcpyDeviceToHost, 0)
        runtime.memcpyAsync(there, here, gpu.model, runtime.memcpyHostToDevice, 0)

    gpu.compare(
        f"spill and prefetch {format_bytes(gpu.model)}",
        gpu.finished(ours),
        {"cudaMemcpyAsync": gpu.finished(bare)},
        target=0.9,
        rounds=5,
    )


def conversions(gpu):
    """The size is that of the wider end."""
    for source_dtype, dtype in itertools.permutations(gpu.dtypes, 2):
        count = gpu.huge // max(DTYPES[source_dtype], DTYPES[dtype])
        source, target = (sc.full(count, 1, name, "cuda") for name in (source_dtype, dtype))
        ones = torch.ones(count, dtype=torch.uint8, device=gpu.torch_device)
        try:
            tensor = ones.to(getattr(torch, source_dtype))
            result = tensor.to(getattr(torch, dtype))
        except (AttributeError, NotImplementedError):
            continue  # This torch lacks the pair.
        gpu.compare(
            f"{source_dtype} to {dtype}, {format_bytes(gpu.huge)}",
            gpu.finished(partial(target.copy_from, source, convert=True)),
            {"torch": gpu.finished(partial(result.copy_, tensor))},
            target=1,
            rounds=3,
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
