"""Copies storages and tensors into shared memory."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping
from typing import Any, TypeVar, overload

from storage_core._api.array import BaseArray
from storage_core._base.sizes import aligned
from storage_core._copy.operations import copy
from storage_core._ipc import arenas, references
from storage_core._memory.allocation import Allocation
from storage_core._memory.view import StridedView, packed_view
from storage_core._placement.allocating import allocate
from storage_core._placement.devices import host_context
from storage_core.errors import InvalidArgumentError

Key = TypeVar("Key")
Value = TypeVar("Value", bound=BaseArray)

references.register()


@overload
def to_shared(x: Value) -> Value: ...
@overload
def to_shared(x: Mapping[Key, Value]) -> dict[Key, Value]: ...
def to_shared(x: BaseArray | Mapping[Any, BaseArray]) -> Any:
    """Return a Storage, a Tensor or a dict of them in host memory that processes can share.

    The results and their views cross `multiprocessing` by reference, and ordinary pickle by value.
    Each is a writable, contiguous copy, or the object itself if that is shared already. One tensor
    under two names is copied once. Guards do not reach across processes. Linux only.
    """
    sources = dict(x) if isinstance(x, Mapping) else {None: x}
    views = {}
    for name, source in sources.items():
        if not isinstance(source, BaseArray):
            where = "" if source is x else f" under {name!r}"
            raise InvalidArgumentError(
                "to_shared takes a Storage, a Tensor or a dict of them, not the "
                f"{type(source).__name__}{where}. Wrap other data with astensor()."
            )
        view = source._view
        view.require_values()
        if arenas.home_of(view.allocation) is None:
            views[name] = view
    copies = _copy(views.values())
    for name, view in views.items():
        sources[name] = sources[name]._like(copies[_identity(view)])
    return sources if isinstance(x, Mapping) else sources[None]


def _copy(views: Collection[StridedView]) -> dict[Hashable, StridedView]:
    """Pack each distinct view into an allocation of its own, all in one arena."""
    distinct = {_identity(view): view for view in views}
    copies = {
        key: _like(v, allocate(host_context(), 0)) for key, v in distinct.items() if not v.size
    }
    padded = {key: aligned(view.nbytes) for key, view in distinct.items() if view.size}
    if padded:
        with arenas.reserve(sum(padded.values())) as (arena, start):
            for key, room in padded.items():
                source = distinct[key]
                copies[key] = _like(source, arena.allocation(start, source.nbytes))
                copy(copies[key], source)
                start += room
    return copies


def _identity(view: StridedView) -> Hashable:
    return view.allocation, view.start, view.dtype, view.shape, view.strides


def _like(source: StridedView, allocation: Allocation) -> StridedView:
    return packed_view(allocation, 0, source.size, source.dtype, source.shape, False)
