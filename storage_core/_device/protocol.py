"""Checks that a plugin follows the backend protocol. Whatever is wrong names its distribution."""

from __future__ import annotations

import inspect
from typing import Any

from storage_core._base.device import Device
from storage_core._base.fork import importing
from storage_core._base.sizes import as_size
from storage_core._device.plugins import Plugin
from storage_core.backend import API_VERSION, Backend, DeviceInfo, capabilities
from storage_core.backend.capabilities import PinnedHandle, StreamObjects
from storage_core.errors import DeviceUnavailableError, InvalidArgumentError

# Every protocol of that module, in its order, but for the handle that one of them returns.
CAPABILITIES: tuple[type, ...] = tuple(
    value
    for value in vars(capabilities).values()
    if getattr(value, "__module__", "") == capabilities.__name__ and value is not PinnedHandle
)
_NUMBERED_STREAMS = ("stream_number", "numbered_stream")


def load(kind: str, plugin: Plugin) -> Any:
    """Import a plugin and return its backend class."""
    if not _can_be_named(kind):
        raise refusal(
            plugin,
            kind,
            "has a kind that no device can name. Rename its entry point: use a letter, then "
            "letters, digits, _ or -, and no other spelling of an existing kind.",
        )
    try:
        with importing():
            return plugin.load()
    except (Exception, SystemExit) as error:
        raise refusal(plugin, kind, f"cannot be imported: {describe(error)}") from error


def start(kind: str, plugin: Plugin, factory: Any) -> tuple[Backend, list[DeviceInfo]]:
    """Make the backend, and list its devices."""
    try:
        backend = factory()
        # The version comes first: a later protocol may have other members.
        if _has(backend, Backend, "api_version") and backend.api_version != API_VERSION:
            raise refusal(
                plugin,
                kind,
                f"has api_version {backend.api_version!r}, and this storage-core accepts "
                f"{API_VERSION}. Install versions that match.",
            )
        require(Backend, backend, plugin, kind)
        infos = [_checked(info, plugin, kind) for info in backend.devices()]
    except DeviceUnavailableError:
        raise
    except (Exception, SystemExit) as error:
        raise refusal(plugin, kind, f"is unavailable: {describe(error)}") from error
    if not infos:
        raise refusal(plugin, kind, "found no device.")
    return backend, infos


def capabilities_of(backend: Backend, device: Device, plugin: Plugin) -> dict[type, Any]:
    """Map each optional protocol to a device's implementation of it, or to None."""
    ask = getattr(backend, "capability", None)
    try:
        declared = {p: ask(device.index, p) if ask else None for p in CAPABILITIES}
    except Exception as error:
        raise refusal(plugin, device.kind, f"cannot open {device}: {describe(error)}") from error
    unused = () if declared[StreamObjects] is None else _NUMBERED_STREAMS
    for protocol, implementation in declared.items():
        if implementation is not None:
            require(protocol, implementation, plugin, device.kind, unused)
    return declared


def _can_be_named(kind: str) -> bool:
    try:
        return Device(kind).kind == kind
    except InvalidArgumentError:
        return False


def _checked(info: object, plugin: Plugin, kind: str) -> DeviceInfo:
    """Return `info` with its sizes as Python integers, which neither overflow nor upset JSON."""
    if not isinstance(info, DeviceInfo):
        raise refusal(plugin, kind, "must return DeviceInfo objects from devices().")

    def size(name: str) -> int | None:
        value = getattr(info, name)
        return None if value is None else as_size(value, name)

    return DeviceInfo(str(info.name), size("total_bytes"), size("max_allocation"))


def _has(implementation: object, protocol: type, name: str) -> bool:
    # A member inherited from the protocol is an empty body: such a `read` would return garbage.
    inherited = inspect.getattr_static(implementation, name, None) is vars(protocol)[name]
    return not inherited and hasattr(implementation, name)


def require(
    protocol: type, implementation: object, plugin: Plugin, kind: str, unused: tuple[str, ...] = ()
) -> None:
    needed = [name for name in vars(protocol) if not name.startswith("_") and name not in unused]
    if missing := [name for name in needed if not _has(implementation, protocol, name)]:
        raise refusal(
            plugin,
            kind,
            f"is incomplete: {type(implementation).__name__} lacks {', '.join(missing)}, "
            f"which {protocol.__name__} requires.",
        )


def refusal(plugin: Plugin, kind: str, reason: str) -> DeviceUnavailableError:
    return DeviceUnavailableError(f"The {kind} backend of {plugin.distribution()} {reason}")


def describe(error: BaseException) -> str:
    text = " ".join(str(error).split())
    return text if type(error) is RuntimeError else f"{type(error).__name__}: {text}"
