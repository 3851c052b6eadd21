"""Gets device memory from the driver, never from CuPy's pools.

`malloc` maps pages for each block, which for a small one takes longer than to fill it. So those
come from the driver's stream-ordered pool where there is one, on a stream that does nothing else.
Peer access does not extend to that pool, so a GPU that another can reach uses it only for scratch.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import NamedTuple

from storage_core_gpu.runtime import cupy_api
from storage_core_gpu.runtime.device import Device
from storage_core_gpu.runtime.memory import CudaHandle
from storage_core_gpu.runtime.streams import CudaEvent, CudaStream

# For a larger block, `malloc` costs little beside the work on it.
POOLED_UP_TO = 4 << 20


class _PooledHandle(CudaHandle):
    __slots__ = ("_stream",)

    def __init__(self, device: Device, nbytes: int, stream: cupy_api.Stream) -> None:
        super().__init__(device, device.runtime.mallocAsync(nbytes, stream.ptr), nbytes)
        self._stream = stream
        try:
            device.runtime.streamSynchronize(stream.ptr)  # Now any stream may use it.
        except BaseException:
            self.free()
            raise

    def free(self) -> None:
        device, stream = self.device, self._stream.ptr
        device.call(device.runtime.freeAsync, self.native, stream)
        # The driver's pool gives its unused memory back only when something is waited for.
        device.call(device.runtime.streamSynchronize, stream)


class _Scratch(NamedTuple):
    block: CudaHandle
    stream: CudaStream
    last_use: CudaEvent


class Allocator:
    """The blocks of one device."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._scratches: deque[_Scratch] = deque()

    def allocate(self, nbytes: int) -> CudaHandle:
        device = self.device
        if nbytes <= POOLED_UP_TO and self._has_pool and not self._has_peer:
            # The pool grows in large steps, so `malloc` may still find room.
            with suppress(MemoryError):
                return device.call(_PooledHandle, device, nbytes, self._stream)
        return CudaHandle(device, device.call(device.runtime.malloc, nbytes), nbytes)

    @contextmanager
    def scratch(self, nbytes: int, stream: CudaStream) -> Iterator[CudaHandle]:
        """Give a block to the work that is queued on `stream` meanwhile. The host does not wait."""
        device = self.device
        if self._has_pool:
            address = device.call(device.runtime.mallocAsync, nbytes, stream.handle)
            try:
                yield CudaHandle(device, address, nbytes)
            finally:
                device.call(device.runtime.freeAsync, address, stream.handle)
        else:
            block = self._idle_scratch(nbytes, stream) or self.allocate(1 << nbytes.bit_length())
            try:
                yield block
            finally:
                self._scratches.append(_Scratch(block, stream, stream.record()))

    def _idle_scratch(self, nbytes: int, stream: CudaStream) -> CudaHandle | None:
        """Take a kept block whose last use is sure to come before later work on `stream`."""
        for scratch in self._scratches.copy():
            if scratch.block.nbytes >= nbytes and (
                scratch.stream is stream or scratch.last_use.done()
            ):
                with suppress(ValueError):  # Another thread has taken it.
                    self._scratches.remove(scratch)
                    return scratch.block
        return None

    @cached_property
    def _has_pool(self) -> bool:
        return self.device.has_memory_pool()

    @cached_property
    def _has_peer(self) -> bool:
        runtime, index = self.device.runtime, self.device.index
        others = set(range(runtime.getDeviceCount())) - {index}
        return any(runtime.deviceCanAccessPeer(other, index) for other in others)

    @cached_property
    def _stream(self) -> cupy_api.Stream:
        return self.device.call(self.device.cuda.Stream, non_blocking=True)
