"""Writes out the live memory by allocating line, and the small views that hold much of it."""

from __future__ import annotations

import gc
import linecache
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress

from storage_core.memory.allocation import Allocation
from storage_core.sizes import format_bytes
from storage_core.storage import Storage
from storage_core.tensor import Tensor
from storage_core.tracing.records import Lease, Site

# Views are small if together they show at most this share of an allocation of at least this size.
_SMALL_SHARE = 0.25
_LARGE_BYTES = 64 * 1024


def describe(leases: list[Lease]) -> str:
    live = {allocation: lease for lease in leases if (allocation := lease.allocation())}
    if not live:
        return "Nothing that was allocated in this trace is live."
    shown = _shown_bytes({one for one, lease in live.items() if lease.nbytes >= _LARGE_BYTES})
    small = {live[one]: n for one, n in shown.items() if n <= live[one].nbytes * _SMALL_SHARE}
    by_memory: dict[str, list[Lease]] = defaultdict(list)
    for lease in live.values():
        by_memory[lease.memory].append(lease)
    sections = ("\n".join(_section(name, by_memory[name], small)) for name in sorted(by_memory))
    return "\n\n".join(sections)


def _section(memory: str, leases: list[Lease], small: dict[Lease, int]) -> Iterator[str]:
    yield f"{memory}: {format_bytes(_total(leases))} live in {_count(leases)}"
    by_site: dict[Site, list[Lease]] = defaultdict(list)
    for lease in leases:
        by_site[lease.site].append(lease)
    for site, group in sorted(by_site.items(), key=lambda item: -_total(item[1])):
        yield f"{format_bytes(_total(group)):>11}  {site} ({_count(group)})"
        if code := linecache.getline(site.filename, site.line).strip():
            yield f"{'':13}{code}"
        if held := [lease for lease in group if lease in small]:
            yield (
                f"{'':13}! small views of {format_bytes(sum(small[lease] for lease in held))} hold "
                f"{format_bytes(_total(held))} in {_count(held)}: keep a clone() instead"
            )


def _shown_bytes(allocations: Collection[Allocation]) -> dict[Allocation, int]:
    """Return how many bytes the views of each allocation show, unless something else holds it.

    The views are looked for among all objects, so that making one costs nothing, traced or not.
    """
    storages: list[Storage] = []
    sizes: dict[int, int] = {}
    for view in gc.get_objects() if allocations else ():
        # Unlike `isinstance`, this wakes no lazy proxy.
        if issubclass(type(view), (Storage, Tensor)):
            with suppress(AttributeError):  # Another thread has not finished making it.
                region = view._region()
                if region.allocation not in allocations:
                    continue
                if isinstance(view, Storage):
                    storages.append(view)
                else:
                    sizes[id(view.storage)] = min(region.nbytes, region.extent().nbytes)
    holders = Counter(storage._allocation for storage in storages)
    shown: dict[Allocation, int] = defaultdict(int)
    for storage in storages:
        if storage.ref_count == holders[storage._allocation]:
            shown[storage._allocation] += sizes.get(id(storage), storage.nbytes)
    return shown


def _total(leases: list[Lease]) -> int:
    return sum(lease.nbytes for lease in leases)


def _count(leases: list[Lease]) -> str:
    return "1 allocation" if len(leases) == 1 else f"{len(leases)} allocations"
