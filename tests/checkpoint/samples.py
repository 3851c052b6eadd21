"""Tensors and hand-built files for the tests, and the safetensors package as their oracle."""

import json
import os
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

import storage_core as sc
from tests.support.parts import need_module

MIB = 2**20
DEVICES = ["cpu", "opencl:0", "wgpu:0", "cuda:0"]
CODES = {
    "bool": "BOOL",
    "int8": "I8",
    "int16": "I16",
    "int32": "I32",
    "int64": "I64",
    "uint8": "U8",
    "uint16": "U16",
    "uint32": "U32",
    "uint64": "U64",
    "float16": "F16",
    "float32": "F32",
    "float64": "F64",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "complex64": "C64",
}
need_module("ml_dtypes")
safetensors = need_module("safetensors")
oracle = need_module("safetensors.numpy")


def noise(shape, dtype, seed=0):
    """Make an array of random bits."""
    nbytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
    bits = np.frombuffer(np.random.default_rng(seed).bytes(nbytes), np.uint8)
    return (bits & 1 if dtype == "bool" else bits.copy()).view(dtype).reshape(shape)


def every_dtype():
    """Make tensors of odd sizes, so that none is aligned by luck, a 0-d and an empty one."""
    arrays = {name: noise((3, 7), name, seed) for seed, name in enumerate(CODES)}
    return {**arrays, "0-d": np.array(2.5, np.float32), "empty": np.zeros((4, 0, 2), np.float64)}


def pack(header, body=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + body


def layout(arrays):
    """Return a header and a body that hold the arrays in the order given, aligned or not."""
    header, body = {}, b""
    for name, array in arrays.items():
        offsets = [len(body), len(body) + array.nbytes]
        code = CODES[array.dtype.name]
        header[name] = {"dtype": code, "shape": list(array.shape), "data_offsets": offsets}
        body += array.tobytes()
    return header, body


def write_shards(folder, shards, index="model.safetensors.index.json"):
    for shard, arrays in shards.items():
        (folder / shard).parent.mkdir(exist_ok=True)
        oracle.save_file(arrays, folder / shard)
    homes = {name: shard for shard, arrays in shards.items() for name in arrays}
    (folder / index).write_text(json.dumps({"metadata": {}, "weight_map": homes}, indent=2))
    return folder / index


def contents(tensors):
    """Return what must agree between two dicts of Tensors or arrays."""
    return {name: (CODES[t.dtype.name], t.shape, t.tobytes()) for name, t in tensors.items()}


def oracle_contents(path):
    found = safetensors.deserialize(Path(path).read_bytes())
    return {name: (t["dtype"], tuple(t["shape"]), bytes(t["data"])) for name, t in found}


@contextmanager
def leaks_nothing(device="cpu"):
    """Check that the block leaves no memory allocated, and no more files open."""

    def in_use():
        sc.synchronize()
        return [sc.memory_stats(each).allocated_bytes for each in ("cpu", device)]

    before, files = in_use(), open_files()
    yield
    assert in_use() == before
    assert open_files() <= files


def open_files():
    if sys.platform != "win32":
        return len(os.listdir("/dev/fd"))
    count = 0
    for descriptor in range(512):
        with suppress(OSError):
            os.fstat(descriptor)
            count += 1
    return count
