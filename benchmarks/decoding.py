"""Whole loads of quantized weights from the page cache, against each format's own arithmetic."""

import tempfile
from pathlib import Path

import gguf
import numpy as np
import safetensors.torch
import torch

import storage_core as sc
from benchmarks.files import HOST_MEMORY
from benchmarks.harness import MIB
from tests.checkpoint.servers import serving_apart
from tests.checkpoint.writers import write_gguf
from tests.support.processes import run_python

ROWS, COLUMNS, WEIGHTS = 4096, 4096, 8


def run(report):
    report.section(f"Decoding {WEIGHTS} weights of {ROWS} by {COLUMNS}")
    for race in (q4_k, block_fp8, nvfp4):
        with tempfile.TemporaryDirectory() as folder:
            race(report, Path(folder, "file"))
        sc.empty_cache()


def random_bytes(*shape, top=256):
    return np.random.default_rng(0).integers(0, top, shape, np.uint8)


def compare(report, work, file, dtype, peers, target=None):
    def ours():
        return sc.load(file, dtype=dtype)

    report.compare(work, ours, peers, target=target, cold=sc.empty_cache, rounds=5)
    with serving_apart(file.parent) as root:
        for place, source in (("a file", str(file)), ("a URL", f"{root}/{file.name}")):
            program = HOST_MEMORY.format(source=repr(source), device="cpu", dtype=dtype)
            beyond = int(run_python(program, timeout=600).stdout) / MIB
            report.figure(f"{work} from {place}, extra memory", beyond, "MiB", at_most=64)


def q4_k(report, file):
    def theirs():
        return [gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(file).tensors]

    blocks = random_bytes(ROWS, COLUMNS // 256, 144)
    blocks[..., :4] = np.float16([2e-4, 1e-3]).view(np.uint8)  # The units of a block's scales.
    write_gguf(file, {f"w{n}": (blocks.reshape(ROWS, -1), "Q4_K") for n in range(WEIGHTS)})
    compare(report, "Q4_K to float32", file, "float32", {"gguf.dequantize": theirs}, target=8)


def save_copies(file, **members):
    copies = {f"{n}.{leaf}": t.clone() for n in range(WEIGHTS) for leaf, t in members.items()}
    safetensors.torch.save_file(copies, file)


def block_fp8(report, file):
    def theirs():
        stored, decoded = safetensors.torch.load_file(file), []
        for n in range(WEIGHTS):
            blocks = stored[f"{n}.weight"].float().view(ROWS // 128, 128, COLUMNS // 128, 128)
            blocks *= stored[f"{n}.weight_scale_inv"][:, None, :, None]
            decoded.append(blocks.view(ROWS, COLUMNS).bfloat16())
        return decoded

    codes = (torch.randn(ROWS, COLUMNS) * 64).to(torch.float8_e4m3fn)
    save_copies(file, weight=codes, weight_scale_inv=torch.rand(ROWS // 128, COLUMNS // 128))
    peers = {"safetensors and torch": theirs}
    compare(report, "block fp8 to bfloat16", file, "bfloat16", peers, target=8)


def nvfp4(report, file):
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    pairs = torch.cartesian_prod(*[torch.cat([sizes, -sizes])] * 2).flip(1)

    def theirs():
        stored, decoded = safetensors.torch.load_file(file), []
        for n in range(WEIGHTS):
            blocks = pairs[stored[f"{n}.weight"].int()].view(ROWS, -1, 16)
            blocks *= (stored[f"{n}.weight_scale"].float() * stored[f"{n}.weight_scale_2"])[
                ..., None
            ]
            decoded.append(blocks.view(ROWS, COLUMNS).bfloat16())
        return decoded

    save_copies(
        file,
        weight=torch.from_numpy(random_bytes(ROWS, COLUMNS // 2)),
        weight_scale=(torch.rand(ROWS, COLUMNS // 16) * 448).to(torch.float8_e4m3fn),
        weight_scale_2=torch.tensor(1e-4),
    )
    compare(report, "NVFP4 to bfloat16", file, "bfloat16", {"safetensors and torch": theirs})
