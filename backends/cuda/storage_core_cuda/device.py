"""Runs CUDA calls on one GPU.

CUDA keeps a current device for each thread, and it belongs to the caller: every call that depends
on it goes through `Device.call`, which puts it back.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import ParamSpec, TypeVar

from storage_core_cuda.seam import Cuda, Status

P = ParamSpec("P")
R = TypeVar("R")


class Device:
    """One GPU, usable from any thread."""

    def __init__(self, cuda: Cuda, index: int) -> None:
        self.cuda = cuda
        self.runtime = cuda.runtime
        self.index = index

    def __str__(self) -> str:
        return f"cuda:{self.index}"

    def call(self, function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Call `function` with this device current. Out of memory becomes MemoryError."""
        previous = self.runtime.getDevice()
        try:
            if previous != self.index:
                self.runtime.setDevice(self.index)
            return function(*args, **kwargs)
        except (self.runtime.CUDARuntimeError, self.cuda.driver.CUDADriverError) as error:
            if error.status == Status.MEMORY_ALLOCATION:
                raise MemoryError(f"{self}: {error}") from error
            raise
        finally:
            if previous != self.index:
                self.runtime.setDevice(previous)
