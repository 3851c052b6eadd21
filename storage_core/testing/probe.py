"""Drives a backend directly, keeping every promise that the core makes to it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from typing import Any

import pytest

import storage_core as sc
from storage_core._device.registry import open_device
from storage_core.backend import StorageHandle, Stream, Streams
from storage_core.testing.samples import Array, noise


class Probe:
    """One device with no core in between. It owns a stream and the blocks that it allocates."""

    def __init__(self, device: str) -> None:
        self.context = open_device(sc.Device(device))
        self.index: int = self.context.device.index
        self._streams = self.context.capabilities[Streams]
        self.stream: Stream | None = None if self._streams is None else self._streams.create()
        self._blocks: list[StorageHandle] = []

    def need(self, protocol: type) -> Any:
        """Return the device's implementation of a capability, or skip the test."""
        implementation: Any = self.context.capabilities[protocol]
        if implementation is None:
            pytest.skip(f"{self.context.device} lacks {protocol.__name__}")
        return implementation

    def siblings(self) -> list[str]:
        """Name the other devices of the same backend, the next one first, or skip the test."""
        count, kind = len(self.context.backend.devices()), self.context.device.kind
        if count == 1:
            pytest.skip(f"{self.context.device} is the only device of its kind")
        return [f"{kind}:{(self.index + step) % count}" for step in range(1, count)]

    def affordable(self, nbytes: int) -> int:
        """Reduce a size until a few such blocks fit on the device."""
        info = self.context.info
        return min(nbytes, (info.max_allocation or 2**62) // 2, (info.total_bytes or 2**62) // 8)

    def allocate(self, nbytes: int) -> StorageHandle:
        block = self.context.allocate(nbytes)
        self._blocks.append(block)
        return block

    def filled(self, data: Array) -> StorageHandle:
        """Allocate a block that holds `data`."""
        block = self.allocate(data.nbytes)
        self.write(block, 0, data)
        return block

    def write(self, block: StorageHandle, offset: int, data: Array) -> None:
        block.write(offset, data.view("uint8").data, self.stream)
        self.settle()

    def read(self, block: StorageHandle, offset: int, nbytes: int) -> Array:
        target = noise(nbytes, seed=255)
        block.read(offset, target.data, self.stream)
        self.settle()
        return target

    def copy(
        self, target: StorageHandle, offset: int, source: StorageHandle, start: int, nbytes: int
    ) -> None:
        target.copy_from(offset, source, start, nbytes, self.stream)
        self.settle()

    def settle(self) -> None:
        """Wait for the work on the probe's stream, if the device has streams."""
        if self.stream is not None:
            self.stream.synchronize()

    def free(self, block: StorageHandle) -> None:
        self._blocks = [other for other in self._blocks if other is not block]
        block.free()

    def close(self) -> None:
        self.settle()
        if self._streams is not None:
            self._streams.synchronize()
        while self._blocks:
            self._blocks.pop().free()


class DeviceTests:
    """What the groups of tests share: the device's name, and ways to reach it."""

    device: str

    @pytest.fixture
    def probe(self) -> Iterator[Probe]:
        with closing(Probe(self.device)) as probe:
            yield probe

    def upload(self, data: Array) -> sc.Storage:
        """Copy `data` to the device. Even on cpu, the result shares no memory with it."""
        return sc.asstorage(data, device=self.device, copy=True)
