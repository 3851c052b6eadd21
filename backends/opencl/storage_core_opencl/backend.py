"""The backend's entry point. It opens a device only when that device is first used."""

import threading

import pyopencl as cl
from storage_core_gpu import kernels

import storage_core.backend as protocols
from storage_core_opencl.buffers import Adoption, Handle
from storage_core_opencl.device import Device, shares_host_memory
from storage_core_opencl.discovery import find_devices
from storage_core_opencl.errors import may_run_out_of_memory
from storage_core_opencl.kernels import OpenCLKernels
from storage_core_opencl.peer import PeerCopy
from storage_core_opencl.pinned import Pinning
from storage_core_opencl.write_mapping import WriteMapping


class OpenCLBackend:
    """Every device of every OpenCL platform."""

    api_version = 1

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._found: list[cl.Device] = []
        self._opened: dict[int, Device] = {}
        self._kernels: dict[int, OpenCLKernels] = {}

    def devices(self) -> list[protocols.DeviceInfo]:
        return [
            protocols.DeviceInfo(d.name.strip(), d.global_mem_size, d.max_mem_alloc_size)
            for d in self._natives()
        ]

    @may_run_out_of_memory
    def allocate(self, index: int, nbytes: int) -> protocols.StorageHandle:
        device = self._open(index)
        return Handle(device, device.allocate(nbytes))

    @may_run_out_of_memory
    def capability(self, index: int, protocol: type) -> object:
        device = self._open(index)
        others = [native for number, native in enumerate(self._natives()) if number != index]
        match protocol:
            case protocols.Runtime:
                return device
            case protocols.Compiler:
                return device.compiler
            case protocols.Streams:
                return device.streams
            case protocols.Pinning:
                return Pinning(device)
            case protocols.Adoption:
                return Adoption(device)
            case protocols.WriteMapping if device.shares_host_memory:
                return WriteMapping()
            case protocols.PeerCopy if any(map(shares_host_memory, others)):
                return PeerCopy()
            case _ if protocol in kernels.CAPABILITIES:
                return self._kernels.setdefault(index, OpenCLKernels(device))
        return None

    def _natives(self) -> list[cl.Device]:
        with self._lock:
            self._found = self._found or find_devices()
            return self._found

    def _open(self, index: int) -> Device:
        with self._lock:
            if index not in self._opened:
                # A signal handler may open it meanwhile, and its context must stay the only one.
                self._opened.setdefault(index, Device(self._natives()[index]))
            return self._opened[index]
