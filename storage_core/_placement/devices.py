"""Turns a device's name into its open `DeviceContext`, and gives it its `Tier`."""

from __future__ import annotations

from contextlib import suppress
from functools import partial

from storage_core._base import fork
from storage_core._base.device import Device, DeviceLike
from storage_core._base.dtypes import is_dtype
from storage_core._base.sizes import MIB
from storage_core._device import registry
from storage_core._device.context import DeviceContext
from storage_core._memory.block import Block
from storage_core._memory.pool import UNLIMITED, Pool
from storage_core._placement import idle_cache
from storage_core._placement.spilling import drop_spares
from storage_core._placement.tiers import Tier, tiers
from storage_core.backend import DeviceInfo
from storage_core.errors import StorageError

STAGING_BYTES = 64 * MIB
"""The most host memory that one device's transfers use at once. Its pinned pool keeps this much."""

_by_spelling: dict[object, DeviceContext] = {}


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
    if context not in tiers:
        _add_tier(context)
    _by_spelling[device] = context
    return context


def host_context() -> DeviceContext:
    return get_context("cpu")


def open_contexts() -> list[DeviceContext]:
    """List the devices in use. The host comes last, since its blocks may wait for the others."""
    return sorted([one for one in list(tiers) if not one.inherited], key=lambda one: one.is_host)


def collect(context: DeviceContext) -> None:
    """Do the work that finalizers left."""
    context.release_finished(True)
    for pool in _pools(context):
        pool.collect()
    tiers[context].trim()


def empty_cache(context: DeviceContext) -> None:
    """Free the cached blocks, and the host copies that were kept only to save a later download."""
    for device in open_contexts() if context.is_host else [context]:
        drop_spares(tiers[device], UNLIMITED)
    context.release_finished(True)
    for pool in _pools(context):
        pool.empty()


def _pools(context: DeviceContext) -> list[Pool]:
    return [pool for pool in (tiers[context].pool, tiers[context].pinned_pool) if pool is not None]


def _add_tier(context: DeviceContext) -> None:
    pool = Pool(str(context.device), context, context.info, partial(_new_block, context))
    pinned_pool = None
    if context.pinning is not None:
        pinned_pool = Pool(
            f"Pinned memory for {context.device}",
            context,
            DeviceInfo("pinned", host_context().info.total_bytes),
            partial(_new_pinned_block, context),
            STAGING_BYTES,
            lambda: [other for other in open_contexts() if other.backend is context.backend],
        )
    context.make_room = partial(_make_room, context)
    tier = Tier(context, pool, pinned_pool)
    if tiers.setdefault(context, tier) is tier and pinned_pool is not None:
        tiers[host_context()].pools.append(pinned_pool)


def _make_room(context: DeviceContext) -> None:
    """Empty the caches after a backend ran out of memory. Those of host memory compete for it."""
    if context.is_host:
        empty_cache(context)
    context.release_finished(True)
    uses_host = context.is_host or context.pinning is not None
    for pool in [tiers[context].pool, *(tiers[host_context()].pools if uses_host else ())]:
        pool.empty()


def _new_block(context: DeviceContext, size: int) -> Block:
    if context.is_host:
        idle_cache.watch(context, tiers[context].pool)
    handle = context.call(context.allocate, size)
    return Block(handle, size, handle, False)


def _new_pinned_block(context: DeviceContext, size: int) -> Block:
    host = host_context()
    assert context.pinning is not None
    assert host.adoption is not None
    locked = context.call(context.pinning.allocate, size)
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
    fork.keep_forever(tiers.copy())  # Their pools hold the drivers' buffers.
    for context in open_contexts():
        with suppress(StorageError):
            tiers[context].pool.restart()
        tiers[context].pools = [tiers[context].pool]  # Pinned memory stays with the parent.
