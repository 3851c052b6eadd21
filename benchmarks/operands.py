"""Inputs for the benchmarks. Every contender gets the same memory, so none has better pages."""

from dataclasses import dataclass

import numpy as np
import pyopencl as cl
import torch

import storage_core as sc

OPENCL = "opencl:0"


@dataclass(frozen=True)
class Operand:
    """One block of host memory, as we, NumPy and torch see it."""

    storage: sc.Storage
    array: np.ndarray
    tensor: torch.Tensor

    @classmethod
    def of(cls, storage):
        return cls(storage, storage.numpy(), torch.from_dlpack(storage))


def weights(nbytes):
    """Make float32 values like a model's. Zeros would let a conversion take a shortcut."""
    values = np.random.default_rng(0).standard_normal(2**16, np.float32)
    return Operand.of(sc.asstorage(np.resize(values, nbytes // 4), copy=True))


def target_for(source, dtype="float32"):
    """Make memory to copy `source` into, with its pages already touched."""
    return Operand.of(sc.full(len(source.storage), 1, dtype))


def opencl_queue():
    """Make a queue for PyOpenCL's side of a race, on the device and the context that we use."""
    return cl.CommandQueue(sc.runtime(OPENCL))


def upload(storage):
    """Copy to the OpenCL device, and wait as the peers do."""
    resident = storage.to(OPENCL)
    sc.synchronize(OPENCL)
    return resident
