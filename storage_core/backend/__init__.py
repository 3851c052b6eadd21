"""Everything that a backend author needs, and the only module that a plugin imports.

Backends move bytes. The core checks bounds, orders work, pools blocks and falls back to NumPy.
"""

from storage_core.backend.capabilities import (
    Adoption,
    BatchCopy,
    Compiler,
    Convert,
    CurrentDevice,
    Decode,
    DLPack,
    Fill,
    HostMemory,
    HostWait,
    PeerCopy,
    PinnedHandle,
    Pinning,
    Runtime,
    StreamObjects,
    Streams,
    StridedCopy,
    WriteMapping,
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
    "BatchCopy",
    "Compiler",
    "Convert",
    "CurrentDevice",
    "DLPack",
    "Decode",
    "DeviceInfo",
    "Event",
    "Fill",
    "HostMemory",
    "HostWait",
    "PeerCopy",
    "PinnedHandle",
    "Pinning",
    "Runtime",
    "StorageHandle",
    "Stream",
    "StreamObjects",
    "Streams",
    "StridedCopy",
    "WriteMapping",
]
