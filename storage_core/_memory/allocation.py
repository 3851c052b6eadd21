"""Allocation: owns some bytes until the last view of them is dropped.

Views, exports and running copies all refer to the allocation, and reach the block through it.
The bytes are in its block, in its backing or in both, and only `_placement` changes which.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Hashable
from typing import Any, Protocol

import numpy as np

from storage_core._base import cython, fork
from storage_core._base.dtypes import NDArray
from storage_core._base.locks import lock
from storage_core._device.context import DeviceContext
from storage_core._device.meta import MetaHandle
from storage_core._memory.block import Block
from storage_core._memory.garbage import hide_from_collector
from storage_core._memory.pool import Pool

# Zero-length work never reaches a backend, so this one handle serves every device.
_NO_MEMORY = MetaHandle(0)


def empty_block() -> Block:
    return Block(_NO_MEMORY, 0, None, False)


class Backing(Protocol):
    """Where the bytes of an allocation are, other than in its block. They never change there."""

    @property
    def host_copy(self) -> Allocation | None:
        """The allocation on the host that has them, if that is where they are."""

    @property
    def is_slow(self) -> bool:
        """Whether reading them waits for a disk or a server."""

    def read_into(self, target: Allocation, start: int, offset: int, nbytes: int) -> None:
        """Copy `nbytes` from `offset` on to byte `start` of a resident target on any device."""


@cython.no_gc
@cython.cclass
class Residency:
    """Where the bytes of one allocation are, and when they will probably be needed next.

    Attributes:
        counted: The size of its block in the statistics.
        backing: The same bytes elsewhere. After a return it is kept until they are written.
        away: While it has no block, what makes it count in `spilled_bytes`. Otherwise None.
        is_blank: Whether it has never been written, so that its bytes need no keeping.
        is_fixed: Whether its address was given out with no way to learn when that use ends.
        is_wanted: Whether a prefetch in the background is to bring it back.
        copy_of: For a host copy, the device in whose statistics it counts once it is on disk.
        uses: How often it was used. A move during which this changes is called off.
        spills: How often it has left, so that a note of its old address is seen to be stale.
        due: When its next use is expected, on the clock of its device's `EvictionQueue`.
        ticket: Which entry of that queue is its own, or 0 if none is.
    """

    def __init__(self, pool: Pool, nbytes: int, counted: int, clock: int) -> None:
        self.pool, self.nbytes, self.counted = pool, nbytes, counted
        self.backing: Backing | None = None
        self.away: object = None
        self.is_blank = self.is_fixed = self.is_wanted = False
        self.copy_of: DeviceContext | None = None
        self.uses = self.spills = self.ticket = self.interval = 0
        self.last_use = self.due = clock


@cython.freelist(8)
@cython.cclass
class _Token:
    """An object that only counts its holders."""

    __slots__ = ()


@cython.no_gc
@cython.freelist(8)
@cython.cclass
class _Finalizer:
    """Returns a block to its pool when dropped. The collector must not see it."""

    __slots__ = ("block", "give_back", "residency")

    block: Block | None
    residency: Residency | None  # So that the collector does not see the backing either.
    give_back: Callable[[Block], None]

    def __del__(self) -> None:
        try:
            if self.block is not None:
                self.give_back(self.block)
        except AttributeError:  # Ctrl-C came before it was filled in.
            pass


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
        residency: None until it may have to move, so that until then its use costs nothing extra.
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
    residency: Residency | None
    finalizer: _Finalizer | None

    def release(self) -> None:
        """Return the block now. The frames of a held exception would otherwise keep it."""
        nothing = empty_block()
        with lock:
            finalizer, residency = self.finalizer, self.residency
            if residency is not None:
                if self.guards:  # Another thread is moving it.
                    return
                residency.backing = residency.away = None
            if finalizer is not None and finalizer.block is not None:
                block, self.block, finalizer.block = finalizer.block, nothing, None
                finalizer.give_back(block)

    def spills(self) -> int:
        """Count how often it has been spilled, each of which changed its address."""
        return 0 if self.residency is None else self.residency.spills

    def token(self) -> object:
        """Return what a Storage, a Tensor or an export must hold to count in `ref_count`."""
        if self.block.lease is None:
            return self.counter
        return self.counter, self.block.require_lease()

    def export_token(self) -> object:
        """Return what an export must hold, besides the allocation and its `token`."""
        if self.exports is None:
            with lock:
                if self.exports is None:
                    self.exports = _Token()
        return self.exports

    def has_exports(self) -> bool:
        with lock:  # Without the GIL, the reference that counting takes would be counted twice.
            return self.exports is not None and sys.getrefcount(self.exports) > _UNCOUNTED

    def ref_count(self) -> int:
        with lock:
            return sys.getrefcount(self.counter) - _UNCOUNTED

    def memory(self) -> memoryview:
        """Return all the bytes of a block that the host can address."""
        context = self.context
        assert context.host_memory is not None
        if not self.block.size:
            return memoryview(bytearray())
        return context.apply(context.host_memory.view, (self.block.handle,))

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
    """Wrap memory that `owner` keeps alive. `_interop.external` must have checked a user's."""
    if not nbytes:
        return _allocation_of(context, Block(_NO_MEMORY, 0, owner, True))
    assert context.adoption is not None
    handle = context.call_with_user_input(context.adoption.adopt, (buffer, nbytes))
    kept = owner, buffer, handle
    block = Block(handle, nbytes, kept if cython.compiled else hide_from_collector(kept), True)
    allocation = _allocation_of(context, block)
    # Adopted without an owner, device memory could not keep itself alive for a later import.
    block.needs_index = owner is not None or context.is_host
    if not context.is_host:
        fork.leave_to_parent(allocation)
    return allocation


def without_memory(context: DeviceContext) -> Allocation:
    return _allocation_of(context, empty_block())


def from_pool(context: DeviceContext, pool: Pool, block: Block | None) -> Allocation:
    """Make the owner of a block that has been taken from `pool`, or that will be."""
    finalizer = _Finalizer()
    finalizer.give_back = pool.give_back
    finalizer.block = block
    if block is None:
        block = empty_block()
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
    allocation.counter = _Token()
    allocation.exports = allocation.residency = None
    allocation.finalizer = None
    return allocation


def _references_with_no_holder() -> int:
    """Measure how many references `ref_count` sees anyway, which differs between builds."""
    allocation = Allocation()
    allocation.counter = _Token()
    return sys.getrefcount(allocation.counter)


_UNCOUNTED = _references_with_no_holder()
