"""The memory layer of a tensor library, without the tensor library."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

# `pickles` is imported now, since an unpickler might do so while another thread forks.
from storage_core import forks, pickles  # noqa: F401
from storage_core.access import NativeView
from storage_core.accounting import MemoryStats, empty_cache, memory_stats, reset_peak, set_limit
from storage_core.constructors import (
    asstorage,
    astensor,
    empty,
    from_dlpack,
    from_native,
    full,
    zeros,
)
from storage_core.device import Device
from storage_core.errors import (
    BackendError,
    BorrowError,
    CopyRequiredError,
    DeviceMismatchError,
    DeviceUnavailableError,
    DTypeMismatchError,
    FileFormatError,
    InvalidArgumentError,
    MetaStorageError,
    OutOfBoundsError,
    OutOfMemoryError,
    ReadOnlyError,
    ShapeMismatchError,
    StorageError,
    UnsupportedDTypeError,
)
from storage_core.registry import BackendStatus, backends, devices, is_available
from storage_core.storage import Storage
from storage_core.streams import Stream, runtime, stream, synchronize
from storage_core.tensor import Tensor

__version__ = "0.1.0+unpublished"

__all__ = [
    "BackendError",
    "BackendStatus",
    "BorrowError",
    "CopyRequiredError",
    "DTypeMismatchError",
    "Device",
    "DeviceMismatchError",
    "DeviceUnavailableError",
    "FileFormatError",
    "InvalidArgumentError",
    "MemoryStats",
    "MetaStorageError",
    "NativeView",
    "OutOfBoundsError",
    "OutOfMemoryError",
    "ReadOnlyError",
    "ShapeMismatchError",
    "Storage",
    "StorageError",
    "Stream",
    "Tensor",
    "Trace",
    "UnsupportedDTypeError",
    "asstorage",
    "astensor",
    "backends",
    "devices",
    "empty",
    "empty_cache",
    "from_dlpack",
    "from_native",
    "full",
    "is_available",
    "load",
    "memory_stats",
    "reset_peak",
    "runtime",
    "save",
    "set_limit",
    "stream",
    "synchronize",
    "to_shared",
    "trace",
    "zeros",
]

if TYPE_CHECKING:
    from storage_core.files import load, save
    from storage_core.sharing import to_shared
    from storage_core.tracing import Trace, trace
else:
    _ON_FIRST_USE = {
        "load": "files",
        "save": "files",
        "to_shared": "sharing",
        "trace": "tracing",
        "Trace": "tracing",
    }

    def __getattr__(name: str) -> object:
        if name not in _ON_FIRST_USE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with forks.importing():
            module = importlib.import_module(f"{__name__}.{_ON_FIRST_USE[name]}")
        return globals().setdefault(name, getattr(module, name))

    def __dir__() -> list[str]:
        return [*__all__, *(name for name in globals() if name.startswith("__"))]
