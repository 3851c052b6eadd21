"""Everything that a backend author needs, and the only module that a plugin imports.

Backends move bytes. The core checks bounds, orders work, pools blocks and falls back to NumPy.
"""

from storage_core.backend.capabilities import (
    Adoption,
    Compiler,
    Convert,
    CurrentDevice,
    DLPack,
    Fill,
    Gather,
    HostMemory,
    PeerCopy,
    PinnedHandle,
    Pinning,
    Runtime,
    Streams,
)
from storage_core.backend.required import (
    API_VERSION,
    Backend,
    DeviceInfo,
    Event,
    StorageHandle,
    Stream,
)

__all__ = [
    "API_VERSION",
    "Adoption",
    "Backend",
    "Compiler",
    "Convert",
    "CurrentDevice",
    "DLPack",
    "DeviceInfo",
    "Event",
    "Fill",
    "Gather",
    "HostMemory",
    "PeerCopy",
    "PinnedHandle",
    "Pinning",
    "Runtime",
    "StorageHandle",
    "Stream",
    "Streams",
]
