"""Starts a plugin and holds it to the protocol. Whatever goes wrong names its distribution."""

from __future__ import annotations

import dataclasses
import inspect
import os
from typing import Any

from storage_core import backend as protocols
from storage_core.backend import API_VERSION, Backend, DeviceInfo, StorageHandle
from storage_core.device import Device
from storage_core.errors import DeviceUnavailableError, InvalidArgumentError
from storage_core.forks import importing
from storage_core.registry.plugins import Plugin
from storage_core.sizes import as_size

CAPABILITIES: tuple[type, ...] = (
    protocols.Runtime,
    protocols.Streams,
    protocols.HostMemory,
    protocols.Pinning,
    protocols.Adoption,
    protocols.PeerCopy,
    protocols.DLPack,
    protocols.Fill,
    protocols.Convert,
    protocols.Gather,
)
# Younger than the first backends, some of which answer every protocol with the same object.
_LATER_CAPABILITIES: tuple[type, ...] = (protocols.Compiler,)
CAPABILITIES += _LATER_CAPABILITIES
_ACCEPTED_VERSIONS = range(1, API_VERSION + 1)


class Driver:
    """One device of a started backend, with the capabilities that it declared when opened."""

    def __init__(self, plugin: Plugin, backend: Backend, device: Device, info: DeviceInfo) -> None:
        self._plugin = plugin
        self._handle_checked = False
        self.backend = backend
        self.device = device
        self.info = info
        self._capabilities: dict[type, Any] = {}

    def open(self) -> None:
        """Ask for the capabilities, once. A backend may make its context then, which is costly."""
        if self._capabilities:
            return
        ask, kind = getattr(self.backend, "capability", None), self.device.kind
        try:
            declared = {p: ask(self.device.index, p) if ask else None for p in CAPABILITIES}
        except Exception as error:
            reason = f"cannot open {self.device}: {_describe(error)}"
            raise _refusal(self._plugin, kind, reason) from error
        for protocol, implementation in declared.items():
            if protocol in _LATER_CAPABILITIES and not any(
                hasattr(implementation, name) for name in _members(protocol)
            ):
                declared[protocol] = None
            elif implementation is not None:
                _require(protocol, implementation, self._plugin, kind)
        if declared[protocols.HostMemory] is not None and self.info.total_bytes is None:
            self.info = dataclasses.replace(self.info, total_bytes=_host_bytes())
        self._capabilities = declared

    @property
    def distribution(self) -> str:
        return self._plugin.distribution()

    @property
    def capability_names(self) -> list[str]:
        return [p.__name__ for p in CAPABILITIES if self._capabilities[p] is not None]

    def capability(self, protocol: type) -> Any:
        """Return the device's implementation of a protocol, or None."""
        return self._capabilities[protocol]

    def prove_host(self) -> None:
        """Raise unless this can serve as cpu, while another backend can still take its place."""
        self.open()
        if None in map(self.capability, (protocols.HostMemory, protocols.Adoption)):
            raise _refusal(self._plugin, "cpu", "lacks HostMemory or Adoption.")
        try:
            self.allocate(64).free()
        except DeviceUnavailableError:
            raise
        except Exception as error:
            raise _refusal(self._plugin, "cpu", f"cannot allocate: {_describe(error)}") from error

    def allocate(self, nbytes: int) -> StorageHandle:
        handle = self.backend.allocate(self.device.index, nbytes)
        if not self._handle_checked:
            try:
                _require(StorageHandle, handle, self._plugin, self.device.kind)
            except DeviceUnavailableError:
                if hasattr(handle, "free"):
                    handle.free()
                raise
            self._handle_checked = True
        return handle


def load(kind: str, plugin: Plugin) -> Any:
    """Import a plugin and return its backend class."""
    if not _can_be_named(kind):
        raise _refusal(
            plugin,
            kind,
            "has a kind that no device can name. Rename its entry point: use a letter, then "
            "letters, digits, _ or -, and no other spelling of an existing kind.",
        )
    try:
        with importing():
            return plugin.load()
    except (Exception, SystemExit) as error:
        raise _refusal(plugin, kind, f"cannot be imported: {_describe(error)}") from error


def start(kind: str, plugin: Plugin, factory: Any) -> list[Driver]:
    """Make the backend, and return a driver for each of its devices."""
    try:
        backend = factory()
        # The version comes first: a later protocol may have other members.
        if _has(backend, Backend, "api_version") and backend.api_version not in _ACCEPTED_VERSIONS:
            raise _refusal(
                plugin,
                kind,
                f"has api_version {backend.api_version!r}, and this storage-core accepts up to "
                f"{API_VERSION}. Install versions that match.",
            )
        _require(Backend, backend, plugin, kind)
        infos = [_checked(info, plugin, kind) for info in backend.devices()]
        drivers = [Driver(plugin, backend, Device(f"{kind}:{n}"), i) for n, i in enumerate(infos)]
    except DeviceUnavailableError:
        raise
    except (Exception, SystemExit) as error:
        raise _refusal(plugin, kind, f"is unavailable: {_describe(error)}") from error
    if not drivers:
        raise _refusal(plugin, kind, "found no device.")
    return drivers


def _can_be_named(kind: str) -> bool:
    try:
        return Device(kind).kind == kind
    except InvalidArgumentError:
        return False


def _checked(info: object, plugin: Plugin, kind: str) -> DeviceInfo:
    """Return `info` with its sizes as Python integers, which neither overflow nor upset JSON."""
    if not isinstance(info, DeviceInfo):
        raise _refusal(plugin, kind, "must return DeviceInfo objects from devices().")

    def size(name: str) -> int | None:
        value = getattr(info, name)
        return None if value is None else as_size(value, name)

    return DeviceInfo(str(info.name), size("total_bytes"), size("max_allocation"))


def _has(implementation: object, protocol: type, name: str) -> bool:
    # A member inherited from the protocol is an empty body: such a `read` would return garbage.
    inherited = inspect.getattr_static(implementation, name, None) is vars(protocol)[name]
    return not inherited and hasattr(implementation, name)


def _members(protocol: type) -> list[str]:
    return [name for name in vars(protocol) if not name.startswith("_")]


def _require(protocol: type, implementation: object, plugin: Plugin, kind: str) -> None:
    if missing := [name for name in _members(protocol) if not _has(implementation, protocol, name)]:
        raise _refusal(
            plugin,
            kind,
            f"is incomplete: {type(implementation).__name__} lacks {', '.join(missing)}, "
            f"which {protocol.__name__} requires.",
        )


def _refusal(plugin: Plugin, kind: str, reason: str) -> DeviceUnavailableError:
    return DeviceUnavailableError(f"The {kind} backend of {plugin.distribution()} {reason}")


def _describe(error: BaseException) -> str:
    text = " ".join(str(error).split())
    return text if type(error) is RuntimeError else f"{type(error).__name__}: {text}"


def _host_bytes() -> int | None:
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):
        return None
