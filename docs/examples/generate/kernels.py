"""Launches the kernels of kernels.cl on Tensors. No other file of the engine knows OpenCL."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl as cl

import storage_core as sc

from .cache import PAGE_SIZE

SOURCE = Path(__file__).with_name("kernels.cl").read_text()
GROUP_SIZE = 32

# How many tensors each kernel takes. Its other arguments are integers.
TENSOR_COUNTS = {
    "linear": 3,
    "project": 5,
    "add_linear": 3,
    "swiglu": 4,
    "rms_norm": 3,
    "rope": 1,
    "attend": 4,
}


class Kernels:
    """The operations of one model on one device. Each queues its kernel and returns at once."""

    def __init__(self, config: dict[str, Any], device: str) -> None:
        self.device = device
        self.heads = config["num_attention_heads"]
        self.kv_heads = config["num_key_value_heads"]
        self.head_size = config["hidden_size"] // self.heads
        options = [
            f"-DHEADS={self.heads}",
            f"-DKV_HEADS={self.kv_heads}",
            f"-DHEAD_SIZE={self.head_size}",
            f"-DPAGE_SIZE={PAGE_SIZE}",
            f"-DROPE_THETA={config['rope_theta']}",
            f"-DNORM_EPSILON={config['rms_norm_eps']}",
        ]
        program = cl.Program(sc.runtime(device), SOURCE).build(options)
        self.compiled = {name: cl.Kernel(program, name) for name in TENSOR_COUNTS}
        for name, kernel in self.compiled.items():
            # Without these types, PyOpenCL would work them out anew at every launch.
            types = [None, np.int64] * TENSOR_COUNTS[name]
            kernel.set_scalar_arg_dtypes(types + [np.int64] * (kernel.num_args - len(types)))

    def launch(
        self, name: str, items: int, read: list[sc.Tensor], write: sc.Tensor, *integers: int
    ) -> None:
        """Queue `items` work-items for each row of `write`.

        `sc.native` brings back any tensor that was spilled, and orders the kernel with all other
        use of these bytes. So a tensor may be dropped while its kernel is still in the queue.
        """
        grid, group = (items, len(write)), (math.gcd(items, GROUP_SIZE), 1)
        with sc.native(read=read, write=[write]) as views:
            tensors = [part for view in views for part in (view.buffer, view.byte_offset)]
            self.compiled[name](views[0].stream, grid, group, *tensors, *integers)

    def linear(self, x: sc.Tensor, weight: sc.Tensor) -> sc.Tensor:
        outputs, inputs = weight.shape
        y = sc.empty((len(x), outputs), "float32", self.device)
        self.launch("linear", outputs, [x, weight], y, inputs)
        return y

    def project(self, x: sc.Tensor, weights: list[sc.Tensor]) -> sc.Tensor:
        qkv = sc.empty((len(x), sum(map(len, weights))), "float32", self.device)
        self.launch("project", qkv.shape[1], [x, *weights], qkv, x.shape[1])
        return qkv

    def add_linear(self, y: sc.Tensor, x: sc.Tensor, weight: sc.Tensor) -> None:
        outputs, inputs = weight.shape
        self.launch("add_linear", outputs, [x, weight], y, inputs)

    def swiglu(self, x: sc.Tensor, gate: sc.Tensor, up: sc.Tensor) -> sc.Tensor:
        outputs, inputs = gate.shape
        y = sc.empty((len(x), outputs), "float32", self.device)
        self.launch("swiglu", outputs, [x, gate, up], y, inputs)
        return y

    def rms_norm(self, x: sc.Tensor, weight: sc.Tensor) -> sc.Tensor:
        y = sc.empty(x.shape, "float32", self.device)
        self.launch("rms_norm", 1, [x, weight], y, len(weight))
        return y

    def rope(self, qkv: sc.Tensor, first_position: int) -> None:
        pairs = (self.heads + self.kv_heads) * self.head_size // 2
        self.launch("rope", pairs, [], qkv, first_position)

    def attend(
        self, qkv: sc.Tensor, cache: sc.Tensor, page_table: sc.Tensor, first_position: int
    ) -> sc.Tensor:
        y = sc.empty((len(qkv), self.heads * self.head_size), "float32", self.device)
        self.launch("attend", self.heads, [qkv, cache, page_table], y, first_position)
        return y
