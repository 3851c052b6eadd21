"""The one way out of Python: the part of `cupy.cuda` that the plugins use, under CuPy's names.

Nothing else imports CuPy. The tests compare these declarations with the real library, and put a
simulator behind `load` and `host_address`. Addresses, events and stream handles are ints.
"""

from __future__ import annotations

import importlib
from enum import IntEnum
from typing import Any, Protocol, Self, cast

from storage_core_gpu.host import host_address as host_address


class Status(IntEnum):
    """The status codes that we act on, the same in CUDA and HIP. CuPy exports none of them."""

    SUCCESS = 0
    MEMORY_ALLOCATION = 2
    INSUFFICIENT_DRIVER = 35
    NO_DEVICE = 100
    NOT_READY = 600
    PEER_ACCESS_ALREADY_ENABLED = 704
    TOO_MANY_PEERS = 711


class CudaError(RuntimeError):
    """The shape of CuPy's exceptions. CuPy resets CUDA's last error before it raises one."""

    status: int


class PointerAttributes(Protocol):
    type: int
    device: int


class Runtime(Protocol):
    CUDARuntimeError: type[CudaError]
    is_hip: bool
    cudaDevAttrMemoryPoolsSupported: int
    eventDisableTiming: int
    hostAllocPortable: int
    memcpyDeviceToDevice: int
    memcpyDeviceToHost: int
    memcpyHostToDevice: int
    memoryTypeDevice: int
    memoryTypeManaged: int
    streamLegacy: int
    streamPerThread: int

    def check_status(self, status: int) -> None: ...

    def getDeviceCount(self) -> int: ...
    def getDeviceProperties(self, device: int) -> dict[str, Any]: ...
    def deviceGetAttribute(self, attrib: int, device: int) -> int: ...
    def getDevice(self) -> int: ...
    def setDevice(self, device: int) -> None: ...
    def deviceSynchronize(self) -> None: ...
    def deviceCanAccessPeer(self, device: int, peerDevice: int) -> int: ...
    def deviceEnablePeerAccess(self, peerDevice: int) -> None: ...

    def malloc(self, size: int) -> int: ...
    def free(self, ptr: int) -> None: ...
    def mallocAsync(self, size: int, stream: int) -> int: ...
    def freeAsync(self, ptr: int, stream: int) -> None: ...
    def hostAlloc(self, size: int, flags: int) -> int: ...
    def freeHost(self, ptr: int) -> None: ...
    def pointerGetAttributes(self, ptr: int) -> PointerAttributes: ...

    def memcpyAsync(self, dst: int, src: int, size: int, kind: int, stream: int) -> None: ...
    def memcpyPeerAsync(
        self, dst: int, dstDevice: int, src: int, srcDevice: int, size: int, stream: int
    ) -> None: ...
    def memsetAsync(self, ptr: int, value: int, size: int, stream: int) -> None: ...

    def streamSynchronize(self, stream: int) -> None: ...
    def streamWaitEvent(self, stream: int, event: int) -> None: ...
    def eventCreateWithFlags(self, flags: int) -> int: ...
    def eventRecord(self, event: int, stream: int) -> None: ...
    def eventQuery(self, event: int) -> int: ...
    def eventSynchronize(self, event: int) -> None: ...


class Driver(Protocol):
    CUDADriverError: type[CudaError]

    def streamGetCtx(self, stream: int) -> int: ...
    def ctxGetCurrent(self) -> int: ...
    def ctxSetCurrent(self, ctx: int) -> None: ...
    def ctxGetDevice(self) -> int: ...


class Compiler(Protocol):
    def compile_using_nvrtc(
        self, source: str, options: tuple[str, ...], arch: str
    ) -> tuple[bytes, object]: ...


class Nvrtc(Protocol):
    def getVersion(self) -> tuple[int, int]: ...
    def getSupportedArchs(self) -> tuple[int, ...]: ...


class Stream(Protocol):
    null: Stream
    ptr: int

    def __init__(self, *, non_blocking: bool) -> None: ...
    def __del__(self) -> None: ...
    @classmethod
    def from_external(cls, obj: object) -> Self: ...


class Function(Protocol):
    def __call__(
        self, grid: tuple[int], block: tuple[int], args: tuple[object, ...], *, stream: Stream
    ) -> None: ...


class Module(Protocol):
    def load(self, cubin: bytes) -> None: ...
    def get_function(self, name: str) -> Function: ...


class Cuda(Protocol):
    """The module `cupy.cuda`."""

    runtime: Runtime
    driver: Driver
    compiler: Compiler
    nvrtc: Nvrtc
    Stream: type[Stream]
    Module: type[Module]


def load(*, hip: bool = False, extras: str = "an extra for your GPU") -> Cuda:
    """Import CuPy's build for ROCm or for CUDA, or raise an ImportError of one line."""
    cure = f"install storage-core with {extras}"
    try:
        cuda = cast(Cuda, importlib.import_module("cupy.cuda"))
    except ImportError as error:
        if error.name == "cupy":
            problem = "CuPy is not installed"
        else:
            problem = f"CuPy cannot be imported ({' '.join(str(error).replace('=', '').split())})"
        raise ImportError(f"{problem}; {cure}") from error
    if cuda.runtime.is_hip != hip:
        raise ImportError(f"CuPy is built for {'CUDA' if hip else 'ROCm'}; uninstall it and {cure}")
    return cuda
