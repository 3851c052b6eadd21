"""Downloading a block of columns from wgpu, and converting there."""

import numpy as np

import storage_core as sc

WGPU = "wgpu:0"
SIDE = 4096


def run(report):
    report.section(f"wgpu on {sc.runtime(WGPU).adapter.info['device']}")
    columns(report, "float32", 1024, 1280)
    columns(report, "float32", 1024, 2048)
    columns(report, "float32", 1024, 3072)
    columns(report, "bfloat16", 1024, 2048)
    columns(report, "uint8", 1001, 2002)
    conversion(report, "float32", "bfloat16")
    conversion(report, "float8_e4m3fn", "float32")


def matrix_of(dtype):
    values = np.random.default_rng(0).standard_normal(SIDE * SIDE, np.float32)
    return sc.Tensor(sc.asstorage(values).to(WGPU, dtype=dtype), (SIDE, SIDE))


def columns(report, dtype, first, stop):
    matrix = matrix_of(dtype)
    report.compare(
        f"download [:, {first}:{stop}] of {SIDE}x{SIDE} {dtype}",
        matrix[:, first:stop].to_numpy,
        {"the whole matrix": matrix.to_numpy},
        target=1,
    )


def conversion(report, source_dtype, dtype):
    storage = matrix_of(source_dtype).storage
    report.compare(
        f"{source_dtype} to {dtype}, {len(storage) // 2**20} Mi elements",
        lambda: storage.to(dtype=dtype),
        {"through the host": lambda: storage.cpu().to(WGPU, dtype=dtype)},
    )
