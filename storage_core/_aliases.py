"""Keeps the module names that stored pickles spell out.

A pickle of a class or function names the module that defined it. Public names now say
`storage_core`, and this table serves the modules of the first release.
"""

from __future__ import annotations

import importlib
import sys
from types import ModuleType

_PUBLIC = "storage_core"
# Each old module, with the names that it defined and where each is now.
_MOVED: dict[str, dict[str, tuple[str, str]]] = {
    module: {name: (_PUBLIC, name) for name in names.split()}
    for module, names in {
        "access": "NativeView",
        "accounting": "MemoryStats empty_cache memory_stats reset_peak set_limit",
        "constructors": "asstorage astensor empty from_dlpack from_native full zeros",
        "device": "Device",
        "files": "load save",
        "files.loading": "load",
        "files.saving": "save",
        "interop": "",
        "registry": "BackendStatus backends devices",
        "registry.kinds": "BackendStatus backends devices",
        "sharing": "to_shared",
        "sharing.copying": "to_shared",
        "storage": "Storage",
        "streams": "Stream runtime stream synchronize",
        "tensor": "Tensor",
        "tracing": "Trace trace",
        "tracing.recording": "Trace trace",
    }.items()
} | {
    "builtin": {},
    "builtin.plain": {"PlainBackend": ("storage_core._device.plain", "PlainBackend")},
    "cli": {"main": ("storage_core._cli", "main")},
    # A pickle of an inherited method names the base class.
    "interop.exportable": {"Exportable": ("storage_core._interop.exportable", "Exportable")},
    "movable": {"Movable": ("storage_core._api.array", "BaseArray")},
}


class _OldModule(ModuleType):
    def __getattr__(self, name: str) -> object:
        moved = _MOVED[self.__name__.removeprefix("storage_core.")].get(name)
        if moved is None:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(moved[0]), moved[1])


def install() -> None:
    """Make the old modules importable. Being loaded already, none becomes an attribute of ours."""
    for name in _MOVED:
        sys.modules.setdefault(f"storage_core.{name}", _OldModule(f"storage_core.{name}"))
