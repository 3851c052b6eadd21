"""The backends that this process has opened, one for each kind.

A kind's failure touches no other kind, and is not remembered: the next use tries again.
"""

from __future__ import annotations

import threading
import warnings
from dataclasses import dataclass

from storage_core._base.device import Device, DeviceLike
from storage_core._base.fork import after_fork, inherited_error, keep_forever, survives_fork
from storage_core._device import plugins, protocol
from storage_core._device.context import DeviceContext
from storage_core._device.meta import MetaBackend
from storage_core._device.plain import PlainBackend
from storage_core._device.plugins import Plugin
from storage_core.errors import DeviceUnavailableError

_META = Plugin(lambda: MetaBackend, lambda: "storage-core")
_PLAIN = Plugin(lambda: PlainBackend, lambda: "storage-core")

_opened: dict[str, list[DeviceContext]] = {}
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
            statuses[kind] = BackendStatus(True, None, contexts_of(kind)[0].plugin.distribution())
        except DeviceUnavailableError as error:
            statuses[kind] = BackendStatus(False, str(error), claims[kind][0].distribution())
    return statuses


def devices() -> list[Device]:
    """List the devices that can be used, `meta` aside. This imports every plugin."""
    kinds = [kind for kind, status in backends().items() if status.available and kind != "meta"]
    return [context.device for kind in kinds for context in contexts_of(kind)]


def is_available(device: DeviceLike) -> bool:
    """Say whether a device's plugin, driver and index all exist. This imports that one plugin."""
    wanted = Device(device)
    try:
        return wanted.index < len(contexts_of(wanted.kind))
    except DeviceUnavailableError:
        return False


def open_device(device: Device) -> DeviceContext:
    found = contexts_of(device.kind)
    if device.index >= len(found):
        names = ", ".join(str(context.device) for context in found)
        raise DeviceUnavailableError(f"There is no {device}. The {device.kind} devices: {names}.")
    with _locks.setdefault(device.kind, threading.RLock()):
        found[device.index].open()
    return found[device.index]


def contexts_of(kind: str) -> list[DeviceContext]:
    """List the devices of a kind, starting its backend on first use. They may not be open yet."""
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


def _open(kind: str, plugin: Plugin, warning: str | None = None) -> list[DeviceContext]:
    # Importing under our lock could deadlock with Python's own import lock.
    factory = protocol.load(kind, plugin)
    with _locks.setdefault(kind, threading.RLock()):
        if kind not in _opened:
            backend, infos = protocol.start(kind, plugin, factory)
            started = [
                DeviceContext(plugin, backend, Device(f"{kind}:{index}"), info)
                for index, info in enumerate(infos)
            ]
            if kind == "cpu":
                _require_host(started[0])
            _opened[kind] = started
            if warning:
                warnings.warn(warning, RuntimeWarning, stacklevel=2)
    return _opened[kind]


def _require_host(context: DeviceContext) -> None:
    """Raise unless this can serve as cpu, while another backend can still take its place."""
    context.open()
    if context.host_memory is None or context.adoption is None:
        raise protocol.refusal(context.plugin, "cpu", "lacks HostMemory or Adoption.")
    try:
        context.allocate(64).free()
    except DeviceUnavailableError:
        raise
    except Exception as error:
        reason = f"cannot allocate: {protocol.describe(error)}"
        raise protocol.refusal(context.plugin, "cpu", reason) from error


@after_fork
def _leave_backends_to_the_parent() -> None:
    # A held lock means that another thread is halfway through starting that driver.
    starting = [kind for kind, lock in _locks.items() if not lock.acquire(blocking=False)]
    _locks.clear()
    _inherited.update(kind for kind in (*_opened, *starting) if not survives_fork(kind))
    for kind, contexts in _opened.items():
        for context in contexts:
            context.inherited = kind in _inherited
            keep_forever(context)
