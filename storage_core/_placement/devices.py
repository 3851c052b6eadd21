"""Turns a device's name into its open `DeviceContext`, with its pools."""

from __future__ import annotations

from contextlib import suppress
from functools import partial

from storage_core._base import fork
from storage_core._base.device import Device, DeviceLike
from storage_core._base.dtypes import is_dtype
from storage_core._base.locks import new_lock
from storage_core._base.sizes import MIB
from storage_core._device import registry
from storage_core._device.context import DeviceContext
from storage_core._memory.block import Block
from storage_core._memory.pool import Pool
from storage_core.backend import DeviceInfo
from storage_core.errors import StorageError

STAGING_BYTES = 64 * MIB
"""The most host memory that one device's transfers use at once. Its pinned pool keeps this much."""

_opened: list[DeviceContext] = []
_by_spelling: dict[object, DeviceContext] = {}
_lock = new_lock()


def get_context(device: DeviceLike) -> DeviceContext:
    """Return the context of a device, opening it on first use."""
    try:
        return _by_spelling[device]
    except (KeyError, TypeError):
        pass
    try:
        context = registry.open_device(Device(device))
    except StorageError as error:
        if is_dtype(device):
            error.args = (f"{device!r} is a dtype, not a device. Pass it as dtype={device!r}.",)
        raise
    # The cpu plugin is imported here, since that must not happen under the lock.
    host = None if context.pinning is None or context.is_host else host_context()
    with _lock:
        if context.pool is None:
            _add_pools(context, host)
            _opened.append(context)
    _by_spelling[device] = context
    return context


def host_context() -> DeviceContext:
    return get_context("cpu")


def open_contexts() -> list[DeviceContext]:
    """List the devices in use. The host comes last, since its blocks may wait for the others."""
    return sorted(_opened, key=lambda context: context.is_host)


def collect(context: DeviceContext) -> None:
    """Do the work that finalizers left."""
    context.release_finished(True)
    for pool in _pools(context):
        pool.collect()


def empty_cache(context: DeviceContext) -> None:
    """Free the cached blocks, and the host copies that were kept only to save a later download."""
    _drop_kept_copies(None if context.is_host else context)
    _empty_pools(context)


def _drop_kept_copies(context: DeviceContext | None = None) -> None:
    for device in open_contexts() if context is None else [context]:
        if device.spiller is not None:
            device.spiller.drop_kept_copies()


def _empty_pools(context: DeviceContext) -> None:
    context.release_finished(True)
    for pool in _pools(context):
        pool.empty()


def _pools(context: DeviceContext) -> list[Pool]:
    return [pool for pool in (context.pool, context.pinned_pool) if pool is not None]


def _add_pools(context: DeviceContext, host: DeviceContext | None) -> None:
    if host is not None:
        context.pinned_pool = Pool(
            f"Pinned memory for {context.device}",
            context,
            DeviceInfo("pinned", host.info.total_bytes),
            partial(_new_pinned_block, context, host),
            STAGING_BYTES,
            lambda: [other for other in open_contexts() if other.backend is context.backend],
        )
    context.make_room = partial(_make_room, context)
    pool = Pool(str(context.device), context, context.info, partial(_new_block, context))
    for host_pool in filter(None, (pool if context.is_host else None, context.pinned_pool)):
        host_pool.drop_spares = _drop_kept_copies
    context.pool = pool


def _make_room(context: DeviceContext) -> None:
    (empty_cache if context.is_host else _empty_pools)(context)
    if context.is_host or context.pinned_pool is not None:
        # The cpu's cache and every pinned one compete for the same host memory.
        for other in open_contexts():
            pool = other.pool if other.is_host else other.pinned_pool
            if pool is not None and other is not context:
                pool.empty()


def _new_block(context: DeviceContext, size: int) -> Block:
    handle = context.call_once(context.allocate, size)
    return Block(handle, size, handle, False)


def _new_pinned_block(context: DeviceContext, host: DeviceContext, size: int) -> Block:
    assert context.pinning is not None
    assert host.adoption is not None
    locked = context.call_once(context.pinning.allocate, size)
    try:
        block = Block(host.call_once(host.adoption.adopt, locked.view, size), size, locked, False)
    except BaseException:
        context.call_once(locked.free)
        raise
    block.pin_for(context)
    return block


@fork.after_fork
def _leave_devices_to_the_parent() -> None:
    _by_spelling.clear()
    _opened[:] = [context for context in _opened if not context.inherited]
    for context in _opened:
        with suppress(StorageError):
            context.pool.restart()
