"""What ROCm does differently from CUDA. The rest of the backend is `storage_core_gpu.runtime`."""

from __future__ import annotations

from typing import Any

from storage_core_gpu.runtime import cupy_api
from storage_core_gpu.runtime.backend import CuPyBackend
from storage_core_gpu.runtime.cupy_api import Status
from storage_core_gpu.runtime.device import Device
from storage_core_gpu.variants import read


class RocmDevice(Device):
    """An AMD GPU. CuPy's ROCm build has no calls for contexts, and no stream-ordered pool."""

    kind, platform = "rocm", "ROCm"
    dl_type, dl_default_streams = 10, (0,)
    conversions = read(__package__, "conversions.h")
    options = ("-O3", "-fno-gpu-flush-denormals-to-zero")

    def current(self) -> int:
        return self.runtime.getDevice()

    def own(self) -> int:
        return self.index

    def make_current(self, number: int) -> None:
        self.runtime.setDevice(number)

    def owner_of_stream(self, native: Any, handle: int) -> int:
        """Take the word of torch's or CuPy's stream. CuPy says -1 for one that it did not make."""
        owner = getattr(native, "device_index", getattr(native, "device_id", -1))
        return self.index if owner == -1 else int(owner)

    def has_memory_pool(self) -> bool:
        return False

    def architecture(self) -> str:
        return str(self.runtime.getDeviceProperties(self.index)["gcnArchName"].decode())


class RocmBackend(CuPyBackend):
    """AMD GPUs."""

    def find_devices(self) -> list[Device]:
        hip = cupy_api.load(hip=True, extras="the extra 'rocm', beside ROCm 7")
        try:
            count = hip.runtime.getDeviceCount()
        except hip.runtime.CUDARuntimeError as error:
            if error.status in (Status.NO_DEVICE, Status.INSUFFICIENT_DRIVER):
                raise RuntimeError("no AMD GPU, or no driver for it") from error
            raise
        return [RocmDevice(hip, index) for index in range(count)]
