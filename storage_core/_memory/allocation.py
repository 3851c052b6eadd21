"""Allocation: owns one block until the last view of it is dropped.

Views, exports and running copies all refer to the allocation, and reach the block through it.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Hashable
from typing import Any

import numpy as np

from storage_core._base import cython
from storage_core._base.dtypes import NDArray
from storage_core._base.locks import new_lock
from storage_core._device.context import DeviceContext
from storage_core._device.meta import MetaHandle
from storage_core._memory.block import Block
from storage_core._memory.pool import Pool

residency_lock = new_lock()
"""Held to give an allocation its `residency`, or to rely on its having none."""

# To count references takes one, which without the GIL another thread would count too.
_counting = new_lock()
# Zero-length work never reaches a backend, so this one handle serves every device.
_NO_MEMORY = MetaHandle(0)
_RELEASED = Block(_NO_MEMORY, 0, None, False)
_new_holder = np.empty((), object).copy


def hide_from_collector(value: object) -> NDArray:
    """Return a holder that keeps `value` from being finalized until the holder itself is freed.

    The collector runs the finalizers of a dead cycle in any order, so one could give memory back
    while another still reads it. It cannot see inside a NumPy array, so `value` is not part of
    the cycle, and outlives all of those finalizers. A cycle through the holder is never collected.

    The compiled core needs no holder: the collector cannot see inside its `no_gc` classes either.
    """
    holder = _new_holder()
    holder[()] = value
    return holder


@cython.no_gc
@cython.cclass
class _Finalizer:
    """Returns a block to its pool when dropped. The collector must not see it."""

    __slots__ = ("block", "returned")

    block: Block | None
    returned: list[Block]

    def __del__(self) -> None:
        if self.block is not None:
            self.returned.append(self.block)


@cython.no_gc
@cython.freelist(8)
@cython.cclass
class Allocation:
    """A block on a device. Made by `allocate`, `allocate_pinned` and `adopt`.

    Attributes:
        guards: The `GuardSet`s that hold, or wait for, any of its bytes.
        counter: Held by each Storage, Tensor and export and by nothing else, so that its
            reference count is their number.
        exports: Like `counter`, but held by exports alone. None until the first.
        residency: What `_copy.spilling` knows of it, or None until that has had to look.
    """

    __slots__ = (
        "__weakref__",
        "block",
        "context",
        "counter",
        "exports",
        "finalizer",
        "guards",
        "residency",
    )

    context: DeviceContext
    block: Block
    guards: tuple[Any, ...]
    counter: object
    exports: object
    residency: Any
    finalizer: _Finalizer | None

    def release(self) -> None:
        """Return the block now. The frames of a held exception would otherwise keep it."""
        with residency_lock:
            residency = self.residency
            if residency is None:
                self.return_block()
                return
        with residency.lock:  # Another thread may be spilling it.
            self.return_block()
            residency.host_copy, residency.is_spilled = None, False

    def return_block(self) -> None:
        finalizer = self.finalizer
        if finalizer is not None and finalizer.block is not None:
            finalizer.block = None
            finalizer.returned.append(self.block)
            self.block = _RELEASED

    def take_block_of(self, other: Allocation) -> None:
        """Take over the block of a new allocation, having returned its own."""
        assert self.finalizer is not None
        assert other.finalizer is not None
        other.finalizer.block = None
        self.block = self.finalizer.block = other.block

    def trips(self) -> int:
        """Count how often it has been spilled, each of which changed its address."""
        return 0 if self.residency is None else int(self.residency.trips)

    def export_token(self) -> object:
        """Return what an export must hold, besides the allocation and its `counter`."""
        if self.exports is None:
            with residency_lock:
                if self.exports is None:
                    self.exports = object()
        return self.exports

    def has_exports(self) -> bool:
        with _counting:
            return self.exports is not None and sys.getrefcount(self.exports) > _UNCOUNTED

    def ref_count(self) -> int:
        with _counting:
            return sys.getrefcount(self.counter) - _UNCOUNTED

    def memory(self) -> memoryview:
        """Return all the bytes of a block that the host can address."""
        context = self.context
        assert context.host_memory is not None
        if not self.block.size:
            return memoryview(bytearray())
        return context.call_once(context.host_memory.view, self.block.handle)

    def address(self) -> int:
        """Return where the host finds the first byte."""
        block = self.block
        if block.address is None:
            memory = self.memory()
            if memory.readonly or not block.size:
                block.address = address_of(np.frombuffer(memory, np.uint8))
            else:  # The same, several times as fast.
                block.address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        return block.address

    def position(self) -> tuple[Hashable, int]:
        """Return an address space and the first byte within it, to compare with another's."""
        context = self.context
        if context.is_host:
            return None, self.address()
        if context.adoption is None or not self.block.size:
            return self.block, 0
        return context.call_once(context.adoption.locate, self.block.handle)


def address_of(array: NDArray) -> int:
    # `array.ctypes` imports a module, which fails in a finalizer at interpreter exit.
    address: int = array.__array_interface__["data"][0]
    return address


def adopt(context: DeviceContext, buffer: object, nbytes: int, owner: object) -> Allocation:
    """Wrap memory that `owner` keeps alive. Only `_interop.external`, which checks it, may."""
    if not nbytes:
        return _allocation_of(context, Block(_NO_MEMORY, 0, owner, True))
    assert context.adoption is not None
    handle = context.call_with_user_input(context.adoption.adopt, buffer, nbytes)
    kept = owner, buffer, handle
    block = Block(handle, nbytes, kept if cython.compiled else hide_from_collector(kept), True)
    allocation = _allocation_of(context, block)
    # Adopted without an owner, device memory could not keep itself alive for a later import.
    block.needs_index = owner is not None or context.is_host
    return allocation


def without_memory(context: DeviceContext) -> Allocation:
    return _allocation_of(context, Block(_NO_MEMORY, 0, None, False))


def from_pool(context: DeviceContext, pool: Pool, nbytes: int) -> Allocation:
    finalizer = _Finalizer()
    finalizer.block = None
    finalizer.returned = pool.returned
    finalizer.block = block = pool.take(nbytes)
    block.needs_index = True
    allocation = _allocation_of(context, block)
    allocation.finalizer = finalizer
    if not cython.compiled:
        allocation.counter = hide_from_collector(finalizer)
    return allocation


def _allocation_of(context: DeviceContext, block: Block) -> Allocation:
    allocation = Allocation()
    allocation.context = context
    allocation.block = block
    allocation.guards = ()
    allocation.counter = object()
    allocation.exports = allocation.residency = None
    allocation.finalizer = None
    return allocation


def _references_with_no_holder() -> int:
    """Measure how many references `ref_count` sees anyway, which differs between builds."""
    allocation = Allocation()
    allocation.counter = object()
    return sys.getrefcount(allocation.counter)


_UNCOUNTED = _references_with_no_holder()
