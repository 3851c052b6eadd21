"""Keeps the `owner` of adopted memory alive, and lets one that holds its own Storage be collected.

The cycle collector runs finalizers in any order, so an owner is kept out of its sight, in a table.
That would keep an owner which refers to the memory for ever. So before a full collection, such an
owner is left to the Storages, exports and queued work that hold its lease.
"""

from __future__ import annotations

import gc
from types import ModuleType
from typing import Any
from weakref import ref

from storage_core._interop.exportable import Exportable
from storage_core._memory.allocation import Allocation

_OLDEST_GENERATION = 2


class Lease:
    def __init__(self, owner: object) -> None:
        self.owner = owner


_leases: dict[ref[Allocation], Lease] = {}


def grant(allocation: Allocation, lease: Lease) -> None:
    allocation.block.lease = ref(lease)
    _leases[ref(allocation, _leases.pop)] = lease
    if gc.is_tracked(lease.owner) and _expose_cycles not in gc.callbacks:
        gc.callbacks.append(_expose_cycles)


def _expose_cycles(phase: str, info: dict[str, int]) -> None:
    if phase != "start" or info["generation"] != _OLDEST_GENERATION:
        return
    seen: dict[int, Any] = {}
    frontier = [lease.owner for lease in _leases.copy().values()]
    while frontier:
        found = {id(one): one for one in frontier if id(one) not in seen and _may_be_garbage(one)}
        seen |= found
        for one in found.values():
            view = getattr(one, "_view", None) if issubclass(type(one), Exportable) else None
            if view is not None:
                _leases.pop(ref(view.allocation), None)
        frontier = gc.get_referents(*found.values())


def _may_be_garbage(value: object) -> bool:
    """Classes and the globals of modules live on, and lead to everything else."""
    is_globals = type(value) is dict and "__builtins__" in value
    return gc.is_tracked(value) and not (is_globals or issubclass(type(value), type | ModuleType))
