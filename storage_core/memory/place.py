"""All that the core keeps for one device: its engine, capabilities, pools and counters."""

from __future__ import annotations

import threading
from contextlib import suppress
from queue import SimpleQueue

from storage_core import backend, dtypes
from storage_core.device import Device, DeviceLike
from storage_core.errors import StorageError
from storage_core.forks import after_fork, keep_for_good, survives_fork
from storage_core.memory.block import Block, Mark
from storage_core.memory.engine import Engine
from storage_core.memory.pool import Pool
from storage_core.registry import Driver, open_driver
from storage_core.sizes import MIB

SLOTS = 8
SLOT_BYTES = 8 * MIB


class Place:
    """An open device. There is one for each device, so places are compared by identity."""

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.device = driver.device
        self.is_host = self.device.kind == "cpu"
        self.is_meta = self.device.kind == "meta"
        self.host_memory: backend.HostMemory | None = driver.capability(backend.HostMemory)
        self.pinning: backend.Pinning | None = driver.capability(backend.Pinning)
        self.adoption: backend.Adoption | None = driver.capability(backend.Adoption)
        self.peer: backend.PeerCopy | None = driver.capability(backend.PeerCopy)
        self.dlpack: backend.DLPack | None = driver.capability(backend.DLPack)
        self.fill: backend.Fill | None = driver.capability(backend.Fill)
        self.convert: backend.Convert | None = driver.capability(backend.Convert)
        self.gather: backend.Gather | None = driver.capability(backend.Gather)
        self.uploaded = self.downloaded = 0
        self.engine = Engine(driver, self.empty_cache)
        self.pool = Pool(str(self.device), self.engine, driver.info, self._create)
        self.pinned_pool: Pool | None = None
        if self.pinning is not None and not self.is_host:
            self.pinned_pool = Pool(
                f"Pinned memory for {self.device}",
                self.engine,
                backend.DeviceInfo("pinned", host().driver.info.total_bytes),
                self._create_pinned,
                pinned_floor=SLOTS * SLOT_BYTES,
            )
        # Each item is the right to one staging slot, and the work that last used it.
        self.slots: SimpleQueue[tuple[Mark, ...]] = SimpleQueue()
        for _ in range(SLOTS):
            self.slots.put(())

    def collect(self) -> None:
        """Do the work that finalizers left."""
        self.engine.sweep(thorough=True)
        for pool in self._pools():
            pool.collect()

    def synchronize(self) -> None:
        # Collecting first lets this wait count for exported blocks that were dropped before it.
        try:
            self.collect()
        finally:
            self.engine.synchronize()
        self.collect()

    def empty_cache(self) -> None:
        self.engine.sweep(thorough=True)
        for pool in self._pools():
            pool.empty()

    def _pools(self) -> list[Pool]:
        return [pool for pool in (self.pool, self.pinned_pool) if pool is not None]

    def _create(self, size: int) -> Block:
        handle = self.engine.attempt(self.driver.allocate, size)
        return Block(handle, size, handle)

    def _create_pinned(self, size: int) -> Block:
        cpu = host()
        assert self.pinning is not None
        assert cpu.adoption is not None
        locked = self.engine.attempt(self.pinning.allocate, size)
        try:
            handle = cpu.engine.attempt(cpu.adoption.adopt, locked.view, size)
        except BaseException:
            self.engine.attempt(locked.free)
            raise
        return Block(handle, size, locked, pinned_for=self.engine)


_places: dict[Device, Place] = {}
_by_spelling: dict[object, Place] = {}
_lock = threading.RLock()


def find(device: DeviceLike) -> Place:
    """Return the place of a device, opening it on first use."""
    try:
        return _by_spelling[device]
    except (KeyError, TypeError):
        pass
    try:
        driver = open_driver(Device(device))
    except StorageError as error:
        if dtypes.is_dtype(device):
            error.args = (f"{device!r} is a dtype, not a device. Pass it as dtype={device!r}.",)
        raise
    if driver.capability(backend.Pinning) is not None and driver.device.kind != "cpu":
        host()  # Its plugin must not be imported under the lock.
    with _lock:
        if driver.device not in _places:
            _places[driver.device] = Place(driver)
    place = _by_spelling[device] = _places[driver.device]
    return place


def host() -> Place:
    return find("cpu")


def opened() -> list[Place]:
    """List the devices that this process has used and still can."""
    return [place for place in list(_places.values()) if not place.engine.inherited]


def selected(device: DeviceLike | None) -> list[Place]:
    """Return one device or all that are open. The host comes last: its blocks await the others."""
    if device is not None:
        return [find(device)]
    return sorted(opened(), key=lambda place: place.is_host)


@after_fork
def _reset() -> None:
    global _lock
    _lock = threading.RLock()
    _by_spelling.clear()
    for place in _places.values():
        place.engine.inherited = not survives_fork(place.device.kind)
        keep_for_good(place)
    for place in opened():
        with suppress(StorageError):
            place.pool.restart()
