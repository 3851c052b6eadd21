"""Sends shared objects through `multiprocessing` as places in an arena, and others by value.

These messages mean something only to live processes on one machine, so they have no version.
A pickler sends each arena once, however many objects in the message lie in it.
"""

from __future__ import annotations

import os
import sys
import threading
from multiprocessing import context, reduction
from typing import Any, NoReturn

from storage_core import pickles
from storage_core._api.storage import Storage, storage_of
from storage_core._api.tensor import Tensor
from storage_core._base import dtypes
from storage_core._ipc import arenas, fd_passing
from storage_core._ipc.arenas import Arena
from storage_core._memory.view import flat_view
from storage_core.errors import BackendError, DeviceUnavailableError, StorageError

# A reducer is not told the protocol, and what it returns for this one suits them all.
_BY_VALUE = 4
# Received arenas leave so many descriptors to the program, or a quarter of a low limit.
_SPARE_DESCRIPTORS = 64


class Unreceived:
    """Stands in a Pool's result for an object whose memory did not arrive. Any use raises why."""

    def __init__(self, error: StorageError) -> None:
        self._kind, self._message = type(error), str(error)

    def __repr__(self) -> str:
        return f"<not received: {self._message}>"

    def _fail(self, *_: object, **__: object) -> NoReturn:
        raise self._kind(self._message)

    __getattr__ = __getitem__ = __setitem__ = __len__ = __iter__ = __reduce_ex__ = _fail


def register() -> None:
    """Teach the pickler of `multiprocessing`, and no other."""
    reduction.register(Arena, _reduce_arena)
    reduction.register(Storage, _reduce_storage)
    reduction.register(Tensor, _reduce_tensor)


def _reduce_tensor(tensor: Tensor) -> tuple[Any, ...]:
    if arenas.home_of(tensor._view.allocation) is None:
        return pickles.reduce(tensor, _BY_VALUE)
    geometry = (tensor.shape, tensor.strides, tensor.offset, tensor.requires_grad)
    return _tensor_over, (tensor.storage, *geometry)


def _tensor_over(storage: Storage | Unreceived, *geometry: Any) -> Tensor | Unreceived:
    return storage if isinstance(storage, Unreceived) else pickles.tensor_over(storage, *geometry)


def _reduce_storage(storage: Storage) -> tuple[Any, ...]:
    allocation = storage._view.allocation
    home = arenas.home_of(allocation)
    if home is None:
        return pickles.reduce(storage, _BY_VALUE)
    view = (storage._view.start, len(storage), dtypes.name_of(storage.dtype), storage.readonly)
    return _storage_in, (*home, allocation.block.size, *view)


def _storage_in(
    arena: Arena | Unreceived,
    first: int,
    nbytes: int,
    start: int,
    count: int,
    dtype: str,
    readonly: bool,
) -> Storage | Unreceived:
    if isinstance(arena, Unreceived):
        return arena
    allocation = arena.allocation(first, nbytes)
    return storage_of(flat_view(allocation, start, count, dtypes.resolve(dtype), readonly))


def _reduce_arena(arena: Arena) -> tuple[Any, ...]:
    if not arena.can_be_sent:
        raise BackendError(
            "This shared memory cannot be sent on: it arrived when this process was short of "
            "descriptors. Raise `ulimit -n`, or send to_shared(x.clone())."
        )
    if context.get_spawning_popen() is not None:
        return _inherit, (arena.key, arena.size, reduction.DupFd(arena.descriptor))
    with arenas.typed_errors(arena.size):
        return _receive, (arena.key, arena.size, os.getpid(), fd_passing.offer(arena))


def _inherit(key: bytes, size: int, passed: Any) -> Arena:
    return _attach(key, passed.detach(), size)


def _receive(key: bytes, size: int, sender: int, ticket: fd_passing.Ticket) -> Arena | Unreceived:
    try:
        return _fetch(key, size, sender, ticket)
    except StorageError as error:
        if not _collects_for_a_pool():
            raise
        return Unreceived(error)


def _collects_for_a_pool() -> bool:
    """Say whether this thread reads a Pool's results. If it raised, the Pool would hang."""
    pool = sys.modules.get("multiprocessing.pool")
    target = getattr(threading.current_thread(), "_target", None)
    return pool is not None and target is pool.Pool._handle_results


def _fetch(key: bytes, size: int, sender: int, ticket: fd_passing.Ticket) -> Arena:
    arena = arenas.mapped(key)
    with arenas.typed_errors(size):
        descriptor = fd_passing.fetch(ticket)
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
    # Descriptors are handed out lowest first, so a high one means that few are left.
    limit = os.sysconf("SC_OPEN_MAX")
    keep = descriptor < limit - min(_SPARE_DESCRIPTORS, limit // 4)
    return arenas.attach(key, descriptor, size, keep=keep)
