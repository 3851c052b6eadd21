"""Sizes and tokens for Dask, which calls these hooks itself. Nothing here imports it.

Dask sends and spills objects with pickle's out-of-band buffers, so those need no hook.
"""

from __future__ import annotations

import hashlib
import sys
from typing import Any

from storage_core import dtypes, pickles
from storage_core.memory.guards import Claim
from storage_core.movable import Movable
from storage_core.sizes import MIB
from storage_core.tensor import Tensor

# Bounds the host copy of elements that are strided or on a device.
_PIECE_BYTES = 16 * MIB


def register_sizeof(sizeof: Any) -> None:
    """The `dask.sizeof` entry point."""
    sizeof.register(Movable, _size_of)


def token_of(source: Movable) -> tuple[object, ...]:
    """Describe an object by its values, in the same way in every process."""
    region = source._region()
    place, digest = region.allocation.place, hashlib.sha256()

    def read() -> None:
        for piece in region.pieces(_PIECE_BYTES):
            digest.update(pickles.host_bytes(piece))

    if region.size and not place.is_meta:
        Claim(None, region.extent()).run(read)
    kind = ("tensor", source.requires_grad) if isinstance(source, Tensor) else ("storage",)
    details = (str(place.device), dtypes.name_of(region.dtype), region.shape, region.readonly)
    return "storage_core", *kind, *details, digest.hexdigest()


def _size_of(source: Movable) -> int:
    """Count the bytes that sending or spilling the object would move."""
    region = source._region()
    count = 0 if region.allocation.place.is_meta else pickles.stored_form(region)[0].size
    return sys.getsizeof(source) + count * region.dtype.itemsize
