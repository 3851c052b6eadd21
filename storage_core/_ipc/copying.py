"""Copies arrays, and trees of them, into shared memory."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping
from numbers import Number
from typing import Any, TypeVar, overload

import numpy as np

from storage_core._api.array import BaseArray
from storage_core._api.creation import astensor
from storage_core._base import trees
from storage_core._base.sizes import aligned
from storage_core._copy.operations import copy
from storage_core._interop.data import release_on_error
from storage_core._ipc import arenas, references
from storage_core._memory.allocation import Allocation
from storage_core._memory.view import StridedView, packed_view
from storage_core._placement.allocating import allocate
from storage_core._placement.devices import host_context
from storage_core.errors import InvalidArgumentError

Key = TypeVar("Key")
Value = TypeVar("Value", bound=BaseArray)

_PLAIN_VALUES = (type(None), Number, str, bytes, np.generic)

references.register()


@overload
def to_shared(x: Value) -> Value: ...
@overload
def to_shared(x: Mapping[Key, Value]) -> dict[Key, Value]: ...
@overload
def to_shared(x: object) -> Any: ...
@release_on_error
def to_shared(x: Any) -> Any:
    """Return an array, or nested dicts, lists and tuples of them, in memory that processes share.

    A Storage stays a Storage, any other array becomes a Tensor, and numbers, strings, bytes and
    None stay as they are. The results and their views cross `multiprocessing` by reference, and
    ordinary pickle by value. Each is a writable, contiguous copy, or the same memory if that is
    shared already. One tensor under two names is copied once. Guards do not reach across
    processes. Linux only.
    """
    tree = trees.map_leaves(x, _imported)
    leaves = trees.leaves(tree)
    views = [leaf._view for leaf in leaves if isinstance(leaf, BaseArray)]
    if leaves and not views:
        raise InvalidArgumentError(
            f"The {type(x).__name__} holds no array to share. Wrap plain values with astensor()."
        )
    for view in views:
        view.require_values()
    copies = _copy([view for view in views if arenas.home_of(view.allocation) is None])

    def shared(leaf: object) -> object:
        if isinstance(leaf, BaseArray) and arenas.home_of(leaf._view.allocation) is None:
            return leaf._like(copies[_identity(leaf._view)])
        return leaf

    return trees.map_leaves(tree, shared)


def _imported(leaf: object) -> object:
    return leaf if isinstance(leaf, (BaseArray, *_PLAIN_VALUES)) else astensor(leaf)


def _copy(views: Collection[StridedView]) -> dict[Hashable, StridedView]:
    """Pack each distinct view into an allocation of its own, all in one arena."""
    distinct = {_identity(view): view for view in views}
    copies = {
        key: _like(v, allocate(host_context(), 0)) for key, v in distinct.items() if not v.size
    }
    padded = {key: aligned(view.nbytes) for key, view in distinct.items() if view.size}
    if padded:
        with arenas.reserve(sum(padded.values())) as (arena, start, _):
            for key, room in padded.items():
                source = distinct[key]
                allocation = arena.allocation(start, source.nbytes, is_new=True)
                assert allocation is not None
                copies[key] = _like(source, allocation)
                copy(copies[key], source)
                start += room
    return copies


def _identity(view: StridedView) -> Hashable:
    allocation = view.allocation
    # Each import of external memory is an allocation of its own, so only its address tells.
    space, base = allocation.position() if allocation.block.external else (allocation, 0)
    return allocation.context, space, base + view.start, view.dtype, view.shape, view.strides


def _like(source: StridedView, allocation: Allocation) -> StridedView:
    return packed_view(allocation, 0, source.size, source.dtype, source.shape, False)
