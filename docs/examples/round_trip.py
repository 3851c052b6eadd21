"""Take real model weights through two OpenCL devices and back, and work on them on the way.

Needs the `pocl` or `opencl` extra, safetensors and huggingface_hub. The first run downloads 360 MB.
"""

import os
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16, which safetensors needs)
import numpy as np
import pyopencl as cl
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import storage_core as sc

Weights = list[np.ndarray[Any, Any]]

MODELS = ["sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"]

NEGATE = """
kernel void negate(global ushort *halves, long start) {
    halves[start + get_global_id(0)] ^= 0x8000;
}
"""


def round_trip(weights: Weights) -> None:
    for array in weights:
        back = sc.asstorage(array).to("opencl:0").to("opencl:1").cpu()
        assert back.tobytes() == array.tobytes()
    print(f"  {len(weights)} tensors came back bit for bit")


def load_as_float16(weights: Weights, device: str) -> tuple[list[sc.Storage], int]:
    """Convert on the device, and return the results with the most memory that this took."""
    sc.reset_peak(device)
    halves = [sc.asstorage(array, device=device).to(dtype="float16") for array in weights]
    return halves, sc.memory_stats(device).peak_bytes


def convert(weights: Weights) -> list[sc.Storage]:
    _, predicted = load_as_float16(weights, "meta")  # A dry run, which allocates nothing.
    downloaded = sc.memory_stats("opencl:0").downloaded_bytes
    halves, peak = load_as_float16(weights, "opencl:0")
    assert sc.memory_stats("opencl:0").downloaded_bytes == downloaded
    for half, array in zip(halves, weights, strict=True):
        assert half.tobytes() == array.astype(np.float16).tobytes()
    print(f"  {len(halves)} tensors became float16 on the device")
    print(f"  peak memory: {predicted:,} bytes predicted on meta, {peak:,} used")
    assert peak == predicted
    return halves


def negate_a_slice(half: sc.Storage) -> None:
    expected = half.to_numpy()
    expected[100:200] *= -1

    program = cl.Program(sc.runtime(half.device), NEGATE).build()
    window = half[100:200]
    with window.native(write=True) as v:
        start = np.int64(v.byte_offset // window.dtype.itemsize)
        program.negate(v.stream, (len(window),), None, v.buffer, start)

    assert half.tobytes() == expected.tobytes()  # The download waits for the kernel.
    print(f"  our own kernel negated {len(window)} of {len(half):,} values")


def tour(model: str) -> None:
    print(model)
    weights = list(load_file(hf_hub_download(model, "model.safetensors")).values())
    round_trip(weights)
    halves = convert([array for array in weights if array.dtype.kind != "i"])
    negate_a_slice(max(halves, key=len))


if __name__ == "__main__":
    os.environ.setdefault("POCL_DEVICES", "pthread pthread")  # Asks PoCL for two devices.
    for model in MODELS:
        tour(model)
