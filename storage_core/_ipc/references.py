"""Sends shared objects through `multiprocessing` as places in an arena, and others by value.

These messages mean something only to live processes on one machine, so they have no version.
A message has one parcel for each arena, however many of its objects lie there.
"""

from __future__ import annotations

import inspect
import os
import threading
import weakref
from multiprocessing import context, reduction
from typing import Any, NoReturn

from storage_core import pickles
from storage_core._api.storage import Storage, storage_of
from storage_core._api.tensor import Tensor
from storage_core._base import dtypes
from storage_core._ipc import arenas, fd_passing, range_locks
from storage_core._ipc.arenas import Arena
from storage_core._memory.allocation import Allocation
from storage_core._memory.view import flat_view
from storage_core.errors import BackendError, DeviceUnavailableError, StorageError

# A reducer is not told the protocol, and what it returns for this one suits them all.
_BY_VALUE = 4


class Unreceived:
    """Stands in a Pool's result for an object whose memory did not arrive. Any use raises why."""

    def __init__(self, error: StorageError) -> None:
        self._kind, self._message = type(error), str(error)

    def __repr__(self) -> str:
        return f"<not received: {self._message}>"

    def _fail(self, *_: object, **__: object) -> NoReturn:
        raise self._kind(self._message)

    __getattr__ = __getitem__ = __setitem__ = __len__ = __iter__ = __reduce_ex__ = _fail


class _Parcel:
    """The allocations of one arena in one message. Only the pickler's memo keeps it alive."""

    def __init__(self, arena: Arena, popen: object) -> None:
        if arena.descriptor is None:
            raise BackendError(
                "This shared memory cannot be sent on: it arrived when this process was short of "
                "descriptors. Raise `ulimit -n`, or send to_shared(x.clone())."
            )
        self._arena, self._descriptor = arena, arena.descriptor
        self._allocations: list[Allocation] = []
        self._holder = None
        if popen is not None:  # A new process inherits its holder, and needs no live sender.
            with arenas.typed_errors(arena.size):
                self._holder = range_locks.new_holder(arena.descriptor)
            weakref.finalize(popen, os.close, self._holder).atexit = False

    def add(self, allocation: Allocation) -> None:
        self._allocations.append(allocation)
        if self._holder is not None:
            fd_passing.hold(self._holder, allocation)

    def __reduce__(self) -> tuple[Any, ...]:
        key, size = self._arena.key, self._arena.size
        if self._holder is not None:
            return _inherit, (key, size, os.getpid(), reduction.DupFd(self._holder))
        with arenas.typed_errors(size):
            ticket = fd_passing.offer(self._descriptor, self._allocations)
        return _receive, (key, size, os.getpid(), ticket)


class _Delivery:
    """A parcel as it arrives. Its holder keeps the ranges until the unpickler has claimed them."""

    def __init__(self, key: bytes, size: int, sender: int, holder: int | None) -> None:
        self._sender, self._holder, self._pid = sender, holder, os.getpid()
        # These outlast the holder, so that the last to let go of a range is one that frees it.
        self._claimed: list[Allocation] = []
        self._arena = arenas.mapped(key)
        if holder is not None:
            # Otherwise any program that this process starts would keep the memory alive.
            os.set_inheritable(holder, False)
            self._arena = arenas.attach(key, holder, size)

    def claim(self, start: int, nbytes: int) -> Allocation:
        allocation = None if self._arena is None else self._arena.allocation(start, nbytes)
        if allocation is None:
            raise DeviceUnavailableError(
                f"The shared memory that process {self._sender} sent is out of reach: it has "
                "ended, or the message was read before. Receive from a worker before joining it."
            )
        self._claimed.append(allocation)
        return allocation

    def __del__(self) -> None:
        if self._holder is not None:
            arena = self._arena
            if arena is not None and arena.descriptor is not None and self._pid == os.getpid():
                range_locks.release(self._holder, 0, arena.size)  # The sender may have a copy.
            os.close(self._holder)


_parcels: weakref.WeakValueDictionary[tuple[object, ...], _Parcel] = weakref.WeakValueDictionary()


def register() -> None:
    """Teach the pickler of `multiprocessing`, and no other."""
    reduction.register(Storage, _reduce_storage)
    _register_tensors(Tensor)
    # That pickler goes by exact type, and would copy a subclass, whose writes would then be lost.
    Tensor.__init_subclass__ = classmethod(_register_new_subclass)  # type: ignore[assignment, method-assign]


def _register_tensors(kind: type[Tensor]) -> None:
    if kind.__reduce_ex__ is Tensor.__reduce_ex__:
        reduction.register(kind, _reduce_tensor)
    for subclass in kind.__subclasses__():
        _register_tensors(subclass)


def _register_new_subclass(kind: type[Tensor], /, **options: object) -> None:
    super(Tensor, kind).__init_subclass__(**options)
    _register_tensors(kind)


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
    popen = context.get_spawning_popen()
    message = home.arena, threading.get_ident(), popen
    parcel = _parcels.get(message) or _parcels.setdefault(message, _Parcel(home.arena, popen))
    parcel.add(allocation)
    return _storage_in, (parcel, home.start, home.nbytes, *view)


def _storage_in(
    delivery: _Delivery | Unreceived,
    first: int,
    nbytes: int,
    start: int,
    count: int,
    dtype: str,
    readonly: bool,
) -> Storage | Unreceived:
    if isinstance(delivery, Unreceived):
        return delivery
    try:
        allocation = delivery.claim(first, nbytes)
    except StorageError as error:
        if not _reads_for_a_pool():
            raise
        return Unreceived(error)
    return storage_of(flat_view(allocation, start, count, dtypes.resolve(dtype), readonly))


def _inherit(key: bytes, size: int, sender: int, passed: Any) -> _Delivery:
    return _Delivery(key, size, sender, passed.detach())


def _receive(
    key: bytes, size: int, sender: int, ticket: fd_passing.Ticket
) -> _Delivery | Unreceived:
    try:
        with arenas.typed_errors(size):
            return _Delivery(key, size, sender, fd_passing.fetch(ticket))
    except StorageError as error:
        if not _reads_for_a_pool():
            raise
        return Unreceived(error)


def _reads_for_a_pool() -> bool:
    """Say whether a Pool is reading the message. If that raised, the Pool would hang."""
    between = __name__, "multiprocessing.connection", "multiprocessing.queues"
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__") in between:
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__") == "multiprocessing.pool"
