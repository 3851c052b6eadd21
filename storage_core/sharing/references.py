"""Sends shared objects through `multiprocessing` as places in an arena, and others by value.

These messages mean something only to live processes on one machine, so they have no version.
A pickler sends each arena once, however many objects in the message lie in it.
"""

from __future__ import annotations

import os
from multiprocessing import context, reduction
from typing import Any

from storage_core import dtypes, pickles
from storage_core.errors import DeviceUnavailableError
from storage_core.sharing import arenas, loans
from storage_core.sharing.arenas import Arena
from storage_core.storage import Storage, window
from storage_core.tensor import Tensor

# A reducer is not told the protocol, and what it returns for this one suits them all.
_BY_VALUE = 4


def register() -> None:
    """Teach the pickler of `multiprocessing`, and no other."""
    reduction.register(Arena, _reduce_arena)
    reduction.register(Storage, _reduce_storage)
    reduction.register(Tensor, _reduce_tensor)


def _reduce_tensor(tensor: Tensor) -> tuple[Any, ...]:
    if arenas.home_of(tensor.storage._allocation) is None:
        return pickles.reduce(tensor, _BY_VALUE)
    geometry = (tensor.shape, tensor.strides, tensor.offset, tensor.requires_grad)
    return pickles.tensor_over, (tensor.storage, *geometry)


def _reduce_storage(storage: Storage) -> tuple[Any, ...]:
    allocation = storage._allocation
    home = arenas.home_of(allocation)
    if home is None:
        return pickles.reduce(storage, _BY_VALUE)
    view = (storage._start, len(storage), dtypes.name_of(storage.dtype), storage.readonly)
    return _storage_in, (*home, allocation.block.size, *view)


def _storage_in(
    arena: Arena, first: int, nbytes: int, start: int, count: int, dtype: str, readonly: bool
) -> Storage:
    return window(arena.allocation(first, nbytes), start, count, dtypes.resolve(dtype), readonly)


def _reduce_arena(arena: Arena) -> tuple[Any, ...]:
    if context.get_spawning_popen() is not None:
        return _inherit, (arena.key, arena.size, reduction.DupFd(arena.descriptor))
    with arenas.typed_errors(arena.size):
        return _borrow, (arena.key, arena.size, os.getpid(), loans.lend(arena))


def _inherit(key: bytes, size: int, passed: Any) -> Arena:
    return _attach(key, passed.detach(), size)


def _borrow(key: bytes, size: int, sender: int, ticket: loans.Ticket) -> Arena:
    arena = arenas.mapped(key)
    with arenas.typed_errors(size):
        descriptor = loans.redeem(ticket)
    if descriptor is None:
        if arena is None:
            raise DeviceUnavailableError(
                f"The shared memory that process {sender} sent is out of reach: that process has "
                "ended, or the message was read before. Receive from a worker before joining it."
            )
    elif arena is None:
        arena = _attach(key, descriptor, size)
    else:
        os.close(descriptor)
    return arena


def _attach(key: bytes, descriptor: int, size: int) -> Arena:
    # Otherwise any program that this process starts would keep the memory alive.
    os.set_inheritable(descriptor, False)
    return arenas.attach(key, descriptor, size)
