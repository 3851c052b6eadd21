"""How much memory each device uses, and the controls on it."""

from __future__ import annotations

import gc
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from storage_core._api.array import BaseArray
from storage_core._base.device import DeviceLike
from storage_core._base.fork import importing
from storage_core._base.sizes import parse_bytes
from storage_core._copy import backings
from storage_core._memory.allocation import Allocation
from storage_core._memory.pool import UNLIMITED
from storage_core._placement import devices, spilling
from storage_core._placement.devices import get_context, open_contexts
from storage_core._placement.tiers import tiers
from storage_core.errors import InvalidArgumentError

if TYPE_CHECKING:
    from storage_core._copy.spill_files import Disk

count_shared_bytes: Callable[[], int] | None = None
"""Set by `_ipc`, which is imported only once memory is shared."""


@dataclass(frozen=True)
class MemoryStats:
    """One device's figures at one moment. Imported and mapped memory is not counted.

    Attributes:
        allocated_bytes: Live blocks, each rounded up to its size class.
        cached_bytes: Dropped blocks that are kept for reuse, or still await their stream.
        reserved_bytes: The sum of those two, which `set_limit` bounds.
        peak_bytes: The most `allocated_bytes` since the start or since `reset_peak`.
        hits: Allocations served from the cache.
        misses: Allocations served by the backend.
        uploaded_bytes: Bytes copied from the host to this device.
        downloaded_bytes: Bytes copied from this device to the host.
        pinned_bytes: Host memory locked for this device, live or cached. It counts against the
            limit of cpu, but in none of its figures.
        spilled_bytes: The allocations that are away from their device, rounded like
            `allocated_bytes`, which leaves them out.
        shared_bytes: On cpu, the pages from `to_shared` that any process still needs, in the arenas
            that this one has a part in. The other figures leave them out.
        disk_bytes: What this device's allocations hold in spill files, rounded in the same way.
    """

    allocated_bytes: int
    cached_bytes: int
    reserved_bytes: int
    peak_bytes: int
    hits: int
    misses: int
    uploaded_bytes: int
    downloaded_bytes: int
    pinned_bytes: int
    spilled_bytes: int = 0
    shared_bytes: int = 0
    disk_bytes: int = 0


def memory_stats(device: DeviceLike) -> MemoryStats:
    """Return a device's figures. Those of `meta` are what a real device would have used."""
    context = get_context(device)
    devices.collect(context)
    tier = tiers[context]
    pool, pinned = tier.pool, tier.pinned_pool
    shared = count_shared_bytes() if count_shared_bytes and context.is_host else 0
    with pool.lock:
        return MemoryStats(
            allocated_bytes=pool.allocated,
            cached_bytes=pool.cached,
            reserved_bytes=pool.allocated + pool.cached,
            peak_bytes=max(pool.peak, pool.allocated),
            hits=pool.hits,
            misses=pool.misses,
            uploaded_bytes=context.uploaded,
            downloaded_bytes=context.downloaded,
            pinned_bytes=0 if pinned is None else pinned.allocated + pinned.cached,
            spilled_bytes=tier.spilled.total(),
            shared_bytes=shared,
            disk_bytes=tier.on_disk.total(),
        )


def reset_peak(device: DeviceLike) -> None:
    """Restart `peak_bytes` from what is allocated now. The cache shrinks to that peak too."""
    pool = tiers[get_context(device)].pool
    pool.collect()
    with pool.lock:
        pool.peak = pool.allocated
    pool.collect()


def empty_cache(device: DeviceLike | None = None) -> None:
    """Give the cached blocks of a device, or of every device in use, back to its driver.

    This waits for the work that is still pending on them.
    """
    for context in open_contexts() if device is None else [get_context(device)]:
        devices.empty_cache(context)


def set_limit(
    device: DeviceLike,
    limit: int | str | None,
    *,
    spill: bool = False,
    spill_dir: str | os.PathLike[str] | None = None,
) -> None:
    """Bound `reserved_bytes`. On cpu, the bound includes the `pinned_bytes` of every device.

    Args:
        device: Whose memory to bound.
        limit: A number of bytes, a string such as "2GiB" or "500 MB", or None.
        spill: Move idle allocations from a device to the host, or from cpu to disk: at once, down
            to the limit, and later whenever an allocation meets the limit or a full device. Without
            it, a limit below the live storages only refuses new ones. Each call sets this anew.
        spill_dir: For cpu, the folder of the spill files. None takes a temporary one on a disk.
    """
    nbytes = UNLIMITED if limit is None else min(parse_bytes(limit, "The limit"), UNLIMITED)
    context = get_context(device)
    tier = tiers[context]
    if spill_dir is not None and not (spill and context.is_host):
        raise InvalidArgumentError(
            "Only the host spills to disk, so spill_dir needs the device cpu and spill=True."
        )
    if context.is_host:
        backings.disk = _disk(spill_dir) if spill else None
        for other in list(tiers.values()):
            spilling.drop_spares(other, tier.in_use() - nbytes)
    was_spilling, tier.back_up = tier.back_up is not None, backings.back_up if spill else None
    if spill and not was_spilling:
        for allocation in [*tier.allocations(), *(_host_allocations() if context.is_host else ())]:
            spilling.make_spillable(allocation)
    tier.limit = nbytes
    spilling.evict(tier, tier.in_use() - nbytes)
    devices.collect(context)
    for pool in tier.pools:
        if tier.reserved() > nbytes:
            pool.empty()


def _disk(folder: str | os.PathLike[str] | None) -> Disk:
    with importing():  # From then on each fork costs a pipe.
        from storage_core._copy.spill_files import Disk
    return Disk(folder)


def _host_allocations() -> list[Allocation]:
    """Look for them among all objects, so that no small call has to list the one that it makes."""
    # Unlike `isinstance`, this wakes no lazy proxy. Another thread may be making one just now.
    arrays = [one for one in gc.get_objects() if issubclass(type(one), BaseArray)]
    found = dict.fromkeys(one._view.allocation for one in arrays if hasattr(one, "_view"))
    return [one for one in found if one.context.is_host and one.finalizer is not None]
