"""Recognises our own memory when it is imported again, so that both views share its guards."""

from __future__ import annotations

import array
import bisect
import mmap
import weakref
from typing import Any, NamedTuple

import numpy as np

from storage_core._base.locks import lock
from storage_core._device.context import DeviceContext
from storage_core._memory.allocation import Allocation
from storage_core._memory.view import StridedView

_OWNERS_OF_MEMORY = (bytes, bytearray, array.array, mmap.mmap)


class ExportBase(np.ndarray[Any, Any]):
    """The `base` of each array that we give out, which owns the allocation."""

    __slots__ = ("allocation", "tokens")
    __hash__ = object.__hash__  # type: ignore[assignment]

    allocation: Allocation
    tokens: tuple[object, object]


class _Entry(NamedTuple):
    reference: weakref.ref[Allocation]
    spills: int
    readonly: bool

    def allocation(self) -> Allocation | None:
        """Return the allocation if it is still at this address."""
        allocation = self.reference()
        return allocation if allocation is not None and allocation.spills() == self.spills else None


class _Index:
    """The exported allocations of one device, by address. Dead entries are swept as it grows."""

    def __init__(self) -> None:
        self.starts: list[int] = []
        self.entries: dict[int, _Entry] = {}
        self.sweep_at = 64

    def add(self, address: int, allocation: Allocation, readonly: bool) -> None:
        if len(self.starts) >= self.sweep_at:
            self.entries = {
                start: e for start, e in self.entries.items() if e.allocation() is not None
            }
            self.starts = sorted(self.entries)
            self.sweep_at = 2 * len(self.starts) + 64
        known = self.entries.get(address)
        if known is None:
            bisect.insort(self.starts, address)
        if known is None or known.allocation() is None:
            self.entries[address] = _Entry(weakref.ref(allocation), allocation.spills(), readonly)

    def find(self, address: int, nbytes: int) -> tuple[Allocation, int, bool] | None:
        for position in reversed(range(bisect.bisect_right(self.starts, address))):
            start = self.starts[position]
            entry = self.entries[start]
            if (allocation := entry.allocation()) is not None:
                fits = address + nbytes <= start + allocation.block.size
                return (allocation, start, entry.readonly) if fits else None
            del self.starts[position], self.entries[start]
        return None


_indexes: dict[DeviceContext, _Index] = {}


def remember(view: StridedView, address: int) -> None:
    """Note that the allocation of `view`, which starts at `address`, has been exported."""
    allocation = view.allocation
    context, block = allocation.context, allocation.block
    if not (block.needs_index and block.size):
        return
    with lock:
        if context not in _indexes:
            _indexes[context] = _Index()
        # Another import of the same external memory may be there first, and may end first.
        block.needs_index = block.external
        _indexes[context].add(address, allocation, view.readonly and block.external)


def is_original(owner: object) -> bool:
    """Say whether `owner` leads to the object that allocated its memory, which is not ours."""
    root = _root(owner)
    return root is None or isinstance(root, _OWNERS_OF_MEMORY)


def recall(
    context: DeviceContext, address: int, nbytes: int, owner: object
) -> tuple[Allocation, int, bool] | None:
    """Return the exported allocation that holds a range, its address, and if it is read-only."""
    if is_original(owner):
        return None
    root = _root(owner)
    if isinstance(root, ExportBase):
        allocation, start = root.allocation, root.allocation.address()
        if start <= address and address + nbytes <= start + allocation.block.size:
            return allocation, start, False
    with lock:
        return _indexes[context].find(address, nbytes) if context in _indexes else None


def _root(owner: object) -> object:
    """Follow views down to what holds their memory: None if an array allocated it."""
    while not (type(owner) is ExportBase and hasattr(owner, "allocation")):
        if isinstance(owner, np.ndarray):
            owner = owner.base
        elif isinstance(owner, memoryview):
            owner = owner.obj
        else:
            break
    return owner
