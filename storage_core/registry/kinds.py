"""The backends that this process has opened, one for each kind.

A kind's failure touches no other kind, and is not remembered: the next use tries again.
"""

from __future__ import annotations

import threading
import warnings
from dataclasses import dataclass

from storage_core.builtin.meta import MetaBackend
from storage_core.builtin.plain import PlainBackend
from storage_core.device import Device, DeviceLike
from storage_core.errors import DeviceUnavailableError
from storage_core.forks import after_fork, inherited_error, survives_fork
from storage_core.registry import drivers, plugins
from storage_core.registry.drivers import Driver
from storage_core.registry.plugins import Plugin

_META = Plugin(lambda: MetaBackend, lambda: "storage-core")
_PLAIN = Plugin(lambda: PlainBackend, lambda: "storage-core")

_opened: dict[str, list[Driver]] = {}
_inherited: set[str] = set()
_locks: dict[str, threading.RLock] = {}


@dataclass(frozen=True)
class BackendStatus:
    """Whether a kind of device can be used.

    Attributes:
        available: True if the backend has a device.
        reason: Why it has none, or None.
        distribution: The name of the distribution that provides it.
    """

    available: bool
    reason: str | None
    distribution: str


def backends() -> dict[str, BackendStatus]:
    """Map each installed kind to its status. This imports every plugin."""
    claims, statuses = plugins.installed(), {}
    for kind in dict.fromkeys(["cpu", *sorted(claims), "meta"]):
        try:
            statuses[kind] = BackendStatus(True, None, drivers_of(kind)[0].distribution)
        except DeviceUnavailableError as error:
            statuses[kind] = BackendStatus(False, str(error), claims[kind][0].distribution())
    return statuses


def devices() -> list[Device]:
    """List the devices that can be used, `meta` aside. This imports every plugin."""
    kinds = [kind for kind, status in backends().items() if status.available and kind != "meta"]
    return [driver.device for kind in kinds for driver in drivers_of(kind)]


def is_available(device: DeviceLike) -> bool:
    """Say whether a device's plugin, driver and index all exist. This imports that one plugin."""
    wanted = Device(device)
    try:
        return wanted.index < len(drivers_of(wanted.kind))
    except DeviceUnavailableError:
        return False


def open_driver(device: Device) -> Driver:
    found = drivers_of(device.kind)
    if device.index >= len(found):
        names = ", ".join(str(driver.device) for driver in found)
        raise DeviceUnavailableError(f"There is no {device}. The {device.kind} devices: {names}.")
    with _locks.setdefault(device.kind, threading.RLock()):
        found[device.index].open()
    return found[device.index]


def drivers_of(kind: str) -> list[Driver]:
    if kind in _inherited:
        raise inherited_error(kind)
    if kind in _opened:
        return _opened[kind]
    if kind == "meta":
        return _open(kind, _META)
    claims = plugins.installed()
    if kind != "cpu":
        return _open(kind, plugins.choose(kind, claims))
    try:
        return _open(kind, plugins.choose(kind, claims) if kind in claims else _PLAIN)
    except DeviceUnavailableError as error:
        return _open(kind, _PLAIN, warning=f"{error} (Using the slower built-in cpu backend.)")


def _open(kind: str, plugin: Plugin, warning: str | None = None) -> list[Driver]:
    # Importing under our lock could deadlock with Python's own import lock.
    factory = drivers.load(kind, plugin)
    with _locks.setdefault(kind, threading.RLock()):
        if kind not in _opened:
            started = drivers.start(kind, plugin, factory)
            if kind == "cpu":
                started[0].prove_host()
            _opened[kind] = started
            if warning:
                warnings.warn(warning, RuntimeWarning, stacklevel=2)
    return _opened[kind]


@after_fork
def _disown_drivers() -> None:
    # A held lock means that another thread is halfway through starting that driver.
    starting = [kind for kind, lock in _locks.items() if not lock.acquire(blocking=False)]
    _locks.clear()
    _inherited.update(kind for kind in (*_opened, *starting) if not survives_fork(kind))
