"""What CUDA does differently from ROCm. The rest of the backend is `storage_core_gpu.runtime`."""

from __future__ import annotations

import _thread
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, TypeVar

from storage_core_gpu.runtime import cupy_api
from storage_core_gpu.runtime.backend import CuPyBackend
from storage_core_gpu.runtime.device import Device
from storage_core_gpu.variants import read

R = TypeVar("R")

_COMPUTE_CAPABILITY = 75, 76  # The attributes for its major and minor number, which CuPy omits.


class CudaDevice(Device):
    """An NVIDIA GPU.

    It switches contexts, not device numbers. A thread that has chosen no device has the number 0,
    and setting that again would make a context on GPU 0, which takes hundreds of megabytes.
    """

    kind, platform = "cuda", "CUDA"
    dl_type, dl_default_streams = 2, (1, 2)
    conversions, options = read(__package__, "conversions.h"), ("--ftz=false",)

    def __init__(self, cuda: cupy_api.Cuda, index: int, opened: list[CudaDevice]) -> None:
        super().__init__(cuda, index)
        self._context = 0
        self._opened = opened  # Shared by all the GPUs.

    def current(self) -> int:
        return self.cuda.driver.ctxGetCurrent()

    def own(self) -> int:
        if not self._context:
            # CuPy reaches a primary context only through `setDevice`, which the thread remembers.
            # Ctrl-C inside `Thread.start` or a Future could leave that thread blocked for ever.
            answers: SimpleQueue[int | Exception] = SimpleQueue()
            _thread.start_new_thread(self._open, (answers,))
            if isinstance(answer := answers.get(), Exception):
                raise answer
            self._context = answer
            self._opened.append(self)
        return self._context

    def _open(self, answers: SimpleQueue[int | Exception]) -> None:
        try:
            self.runtime.setDevice(self.index)
            answers.put(self.current())
        except Exception as error:
            answers.put(error)

    def make_current(self, number: int) -> None:
        self.cuda.driver.ctxSetCurrent(number)

    def ask_any(self, question: Callable[[int], R], argument: int) -> R:
        if self.current():
            return question(argument)
        return (self._opened[0] if self._opened else self).call(question, argument)

    def owner_of_stream(self, native: Any, handle: int) -> int:
        """Ask the driver, since CuPy does not know the device of a stream that it did not make."""
        driver = self.cuda.driver
        try:
            context = self.call(driver.streamGetCtx, handle)
        except driver.CUDADriverError as error:
            raise ValueError(f"{handle:#x} is not a live CUDA stream: {error}") from error
        previous = self.current()
        try:
            self.make_current(context)
            return driver.ctxGetDevice()
        finally:
            self.make_current(previous)

    def has_memory_pool(self) -> bool:
        attribute = self.runtime.cudaDevAttrMemoryPoolsSupported
        return bool(self.runtime.deviceGetAttribute(attribute, self.index))

    def architecture(self) -> str:
        parts = (self.runtime.deviceGetAttribute(part, self.index) for part in _COMPUTE_CAPABILITY)
        return "".join(map(str, parts))

    def problem(self) -> str | None:
        architecture, known = int(self.architecture()), self.cuda.nvrtc.getSupportedArchs()
        if architecture in known:
            return None
        cure = (
            "Uninstall CuPy and NVRTC, and install storage-core with the extra 'cuda' (CUDA 12)."
            if architecture < min(known)
            else "Upgrade NVRTC, or install storage-core with the extra 'cuda13'."
        )
        return (
            f"NVRTC {self.cuda.nvrtc.getVersion()[0]} builds no kernels for sm_{architecture}, so "
            f"conversions and strided copies go through the host, which is slower. {cure}"
        )


class CudaBackend(CuPyBackend):
    """NVIDIA GPUs."""

    def find_devices(self) -> list[Device]:
        extras = "the extra 'cuda' (CUDA 12) or 'cuda13'"
        cuda = cupy_api.load(hip=False, extras=extras)
        try:
            count = cuda.runtime.getDeviceCount()
        except cuda.runtime.CUDARuntimeError as error:
            if error.status == cupy_api.Status.INSUFFICIENT_DRIVER:
                raise RuntimeError("no NVIDIA driver, or one too old for this CuPy") from error
            raise
        opened: list[CudaDevice] = []
        return [CudaDevice(cuda, index, opened) for index in range(count)]
