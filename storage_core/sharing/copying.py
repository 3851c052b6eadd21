"""Copies storages and tensors into shared memory."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, TypeVar, overload

from storage_core import transfer
from storage_core.errors import InvalidArgumentError
from storage_core.memory.allocation import Allocation, Span, allocate
from storage_core.memory.place import host
from storage_core.memory.region import Region
from storage_core.movable import Movable
from storage_core.sharing import arenas, references
from storage_core.sizes import aligned

Key = TypeVar("Key")
Value = TypeVar("Value", bound=Movable)

references.register()


@overload
def to_shared(x: Value) -> Value: ...
@overload
def to_shared(x: Mapping[Key, Value]) -> dict[Key, Value]: ...
def to_shared(x: Movable | Mapping[Any, Movable]) -> Any:
    """Return a Storage, a Tensor or a dict of them in host memory that processes can share.

    The results and their views cross `multiprocessing` by reference, and ordinary pickle by value.
    Each is a writable, contiguous copy, or the object itself if that is shared already. One tensor
    under two names is copied once. Guards do not reach across processes. Linux only.
    """
    sources = dict(x) if isinstance(x, Mapping) else {None: x}
    regions = {}
    for name, source in sources.items():
        if not isinstance(source, Movable):
            where = "" if source is x else f" under {name!r}"
            raise InvalidArgumentError(
                "to_shared takes a Storage, a Tensor or a dict of them, not the "
                f"{type(source).__name__}{where}. Wrap other data with astensor()."
            )
        region = source._region()
        region.require_values()
        if arenas.home_of(region.allocation) is None:
            regions[name] = region
    copies = _copy(regions.values())
    for name, region in regions.items():
        sources[name] = sources[name]._like(copies[region], region.dtype)
    return sources if isinstance(x, Mapping) else sources[None]


def _copy(regions: Collection[Region]) -> dict[Region, Allocation]:
    """Pack each distinct region into an allocation of its own, all in one arena."""
    copies = {region: allocate(host(), 0) for region in regions if not region.nbytes}
    padded = {region: aligned(region.nbytes) for region in regions if region.nbytes}
    if padded:
        with arenas.reserve(sum(padded.values())) as (arena, start):
            for region, room in padded.items():
                copies[region] = copy = arena.allocation(start, region.nbytes)
                transfer.assign(Span(copy, 0, region.nbytes), region.dtype, region)
                start += room
    return copies
