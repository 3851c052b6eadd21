"""Hands memory out as arrays, and recognises it when it comes back."""

from __future__ import annotations

import array
import bisect
import mmap
import threading
import weakref
from typing import Any

import numpy as np

from storage_core.dtypes import NDArray, is_extended
from storage_core.forks import after_fork
from storage_core.memory import ordering
from storage_core.memory.allocation import Allocation
from storage_core.memory.place import Place
from storage_core.memory.region import Region


class Lender:
    """Shows NumPy memory at an address, and becomes the array's base, which keeps `kept` alive."""

    __slots__ = ("__array_interface__", "__weakref__", "kept")

    def __init__(self, interface: dict[str, Any], *kept: object) -> None:
        self.__array_interface__ = interface
        self.kept = kept


def describe(region: Region, address: int) -> dict[str, Any]:
    """Return the array interface of a region whose allocation starts at `address`."""
    dtype = region.dtype
    strides = None if region.is_contiguous else tuple(s * dtype.itemsize for s in region.strides)
    typestr = f"<V{dtype.itemsize}" if is_extended(dtype) else dtype.str
    return {
        "version": 3,
        "data": (address + region.start, region.readonly),
        "typestr": typestr,
        "descr": [("", typestr)],  # Optional, but NumPy 2.1.0 crashes on a V type without it.
        "shape": region.shape,
        "strides": strides,
    }


def to_array(region: Region) -> NDArray:
    """Return host memory as an array that owns it, once the work pending on it has ended."""
    region.require_host()
    allocation, block = region.allocation, region.allocation.block
    lender = Lender(describe(region, allocation.address()), allocation, allocation.tally)
    if block.pinned_for is not None and block.arrays is not None:
        block.pinned_for.queue()  # Raises in a forked child, which may not have these pages.
        block.arrays.add(lender)
    if block.marks:
        ordering.follow(None, region.extent(), write=not region.readonly)
    # Foreign memory is known by its arrays' bases alone, so that a second import stays apart.
    if not block.foreign:
        remember(region, allocation.address())
    lent = np.asarray(lender)
    return lent.view(region.dtype) if is_extended(region.dtype) else lent


def _root(owner: object) -> object:
    """Follow views down to what holds their memory: None if an array allocated it."""
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return owner


class _Index:
    """The exported allocations of one device, by address. Dead entries are swept as it grows."""

    def __init__(self) -> None:
        self.starts: list[int] = []
        self.entries: dict[int, tuple[weakref.ref[Allocation], bool]] = {}
        self.sweep_at = 64

    def add(self, address: int, allocation: Allocation, readonly: bool) -> None:
        if len(self.starts) >= self.sweep_at:
            self.entries = {start: e for start, e in self.entries.items() if e[0]() is not None}
            self.starts = sorted(self.entries)
            self.sweep_at = 2 * len(self.starts) + 64
        known = self.entries.get(address)
        if known is None:
            bisect.insort(self.starts, address)
        if known is None or known[0]() is None:
            self.entries[address] = weakref.ref(allocation), readonly

    def find(self, address: int, nbytes: int) -> tuple[Allocation, int, bool] | None:
        for position in reversed(range(bisect.bisect_right(self.starts, address))):
            start = self.starts[position]
            reference, readonly = self.entries[start]
            if (allocation := reference()) is not None:
                fits = address + nbytes <= start + allocation.block.size
                return (allocation, start, readonly) if fits else None
            del self.starts[position], self.entries[start]
        return None


_indexes: dict[Place, _Index] = {}
_lock = threading.RLock()


def remember(region: Region, address: int) -> None:
    """Note that the allocation of `region`, which starts at `address`, has been exported."""
    allocation = region.allocation
    place, block = allocation.place, allocation.block
    # Adopted without an owner, device memory could not keep itself alive for a later import.
    if not block.size or (block.foreign and not place.is_host and block.owner.item()[0] is None):
        return
    with _lock:
        if place not in _indexes:
            _indexes[place] = _Index()
        _indexes[place].add(address, allocation, region.readonly and block.foreign)


def recall(
    place: Place, address: int, nbytes: int, owner: object
) -> tuple[Allocation, int, bool] | None:
    """Return the exported allocation that holds a range, its address, and if it is read-only."""
    root = _root(owner)
    if root is None or isinstance(root, bytes | bytearray | array.array | mmap.mmap):
        return None  # This is the original, whatever we have made of it before.
    if isinstance(root, Lender) and isinstance(allocation := root.kept[0], Allocation):
        start = allocation.address()
        if start <= address and address + nbytes <= start + allocation.block.size:
            return allocation, start, False
    with _lock:
        return _indexes[place].find(address, nbytes) if place in _indexes else None


@after_fork
def _reset() -> None:
    global _lock
    _lock = threading.RLock()
