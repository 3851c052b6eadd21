"""Keeps the module names under which the first release pickled its records."""

from __future__ import annotations

import sys
from types import ModuleType

_RECORDS = "storage_core._tracing.records"
# Each old module, and where each of its classes is now. Python imports a module's parent first.
_MOVED: dict[str, dict[str, str]] = {
    "access": {"NativeView": "storage_core:NativeView"},
    "accounting": {"MemoryStats": "storage_core:MemoryStats"},
    "registry": {},
    "registry.kinds": {"BackendStatus": "storage_core:BackendStatus"},
    "tracing": {},
    "tracing.recording": {"Trace": "storage_core:Trace"},
    "tracing.records": {
        "Lease": f"{_RECORDS}:Lifetime",
        "Site": f"{_RECORDS}:Site",
        "Transfer": f"{_RECORDS}:Transfer",
    },
}


class _OldModule(ModuleType):
    def __getattr__(self, name: str) -> object:
        moved = _MOVED[self.__name__.removeprefix("storage_core.")].get(name)
        if moved is None:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        import pkgutil

        return pkgutil.resolve_name(moved)


def install() -> None:
    """Make the old modules importable. Being loaded already, none becomes an attribute of ours."""
    for name in _MOVED:
        sys.modules.setdefault(f"storage_core.{name}", _OldModule(f"storage_core.{name}"))
