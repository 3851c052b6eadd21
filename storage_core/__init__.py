"""The memory layer of a tensor library, without the tensor library."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

# This comes first, since it decides whether the modules below are the compiled ones.
from storage_core._base import build as _build  # noqa: F401

# isort: split
# `pickles` is imported now, since an unpickler might do so while another thread forks.
from storage_core import _aliases, pickles  # noqa: F401
from storage_core._api.creation import (
    asstorage,
    astensor,
    empty,
    from_dlpack,
    from_native,
    full,
    zeros,
)
from storage_core._api.scopes import NativeView, native
from storage_core._api.spill import prefetch, spill
from storage_core._api.stats import MemoryStats, empty_cache, memory_stats, reset_peak, set_limit
from storage_core._api.storage import Storage
from storage_core._api.streams import Event, Stream, current_stream, runtime, stream, synchronize
from storage_core._api.tensor import Tensor
from storage_core._base import fork as _fork
from storage_core._base.device import Device
from storage_core._device.registry import BackendStatus, backends, devices, is_available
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

__version__ = "0.1.0+unpublished"

__all__ = [
    "BackendError",
    "BackendStatus",
    "BorrowError",
    "Checkpoint",
    "CopyRequiredError",
    "DTypeMismatchError",
    "Device",
    "DeviceMismatchError",
    "DeviceUnavailableError",
    "Event",
    "FileFormatError",
    "InvalidArgumentError",
    "MemoryStats",
    "MetaStorageError",
    "NativeView",
    "Opaque",
    "OutOfBoundsError",
    "OutOfMemoryError",
    "Part",
    "ReadOnlyError",
    "ShapeMismatchError",
    "Storage",
    "StorageError",
    "Stream",
    "Tensor",
    "TensorInfo",
    "Trace",
    "UnsupportedDTypeError",
    "asstorage",
    "astensor",
    "backends",
    "commit_parts",
    "current_stream",
    "devices",
    "empty",
    "empty_cache",
    "from_dlpack",
    "from_native",
    "full",
    "is_available",
    "load",
    "memory_stats",
    "native",
    "prefetch",
    "reset_peak",
    "runtime",
    "save",
    "save_parts",
    "set_limit",
    "spill",
    "stream",
    "synchronize",
    "to_shared",
    "trace",
    "zeros",
]


def _publish(values: dict[str, object]) -> None:
    """Make objects say that they live here, so that no pickle of them names a private module."""
    for name, value in values.items():
        value.__module__ = __name__
        globals()[name] = value


_publish({name: value for name, value in globals().items() if name in __all__})
_aliases.install()

if TYPE_CHECKING:
    from storage_core._checkpoint import (
        Checkpoint,
        Opaque,
        Part,
        TensorInfo,
        commit_parts,
        load,
        save,
        save_parts,
    )
    from storage_core._ipc import to_shared
    from storage_core._tracing import Trace, trace
else:
    _ON_FIRST_USE = {
        "_checkpoint": (
            *("Checkpoint", "Opaque", "Part", "TensorInfo"),
            *("commit_parts", "load", "save", "save_parts"),
        ),
        "_ipc": ("to_shared",),
        "_tracing": ("Trace", "trace"),
    }

    def __getattr__(name: str) -> object:
        for package, names in _ON_FIRST_USE.items():
            if name in names:
                with _fork.importing():
                    module = importlib.import_module(f"{__name__}.{package}")
                _publish({each: getattr(module, each) for each in names})
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, *(name for name in globals() if name.startswith("__"))]
