"""Writes out the live memory by allocating line, and the small views that hold much of it."""

from __future__ import annotations

import gc
import linecache
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress

from storage_core._api.storage import Storage
from storage_core._api.tensor import Tensor
from storage_core._base.sizes import format_bytes
from storage_core._memory.allocation import Allocation
from storage_core._tracing.records import Lifetime, Site

# Views are small if together they show at most this share of an allocation of at least this size.
_SMALL_SHARE = 0.25
_LARGE_BYTES = 64 * 1024


def describe(lifetimes: list[Lifetime]) -> str:
    live = {allocation: lifetime for lifetime in lifetimes if (allocation := lifetime.allocation())}
    if not live:
        return "Nothing that was allocated in this trace is live."
    shown = _shown_bytes({one for one, lifetime in live.items() if lifetime.nbytes >= _LARGE_BYTES})
    small = {live[one]: n for one, n in shown.items() if n <= live[one].nbytes * _SMALL_SHARE}
    by_memory: dict[str, list[Lifetime]] = defaultdict(list)
    for lifetime in live.values():
        by_memory[lifetime.memory].append(lifetime)
    sections = ("\n".join(_section(name, by_memory[name], small)) for name in sorted(by_memory))
    return "\n\n".join(sections)


def _section(memory: str, lifetimes: list[Lifetime], small: dict[Lifetime, int]) -> Iterator[str]:
    yield f"{memory}: {format_bytes(_total(lifetimes))} live in {_count(lifetimes)}"
    by_site: dict[Site, list[Lifetime]] = defaultdict(list)
    for lifetime in lifetimes:
        by_site[lifetime.site].append(lifetime)
    for site, group in sorted(by_site.items(), key=lambda item: -_total(item[1])):
        yield f"{format_bytes(_total(group)):>11}  {site} ({_count(group)})"
        if code := linecache.getline(site.filename, site.line).strip():
            yield f"{'':13}{code}"
        if held := [lifetime for lifetime in group if lifetime in small]:
            shown = sum(small[lifetime] for lifetime in held)
            yield (
                f"{'':13}! small views of {format_bytes(shown)} hold "
                f"{format_bytes(_total(held))} in {_count(held)}: keep a clone() instead"
            )


def _shown_bytes(allocations: Collection[Allocation]) -> dict[Allocation, int]:
    """Return how many bytes the views of each allocation show, unless something else holds it.

    The views are looked for among all objects, so that making one costs nothing, traced or not.
    """
    holders: list[Storage | Tensor] = []
    sizes: dict[int, int] = {}
    for holder in gc.get_objects() if allocations else ():
        # Unlike `isinstance`, this wakes no lazy proxy.
        if issubclass(type(holder), (Storage, Tensor)):
            with suppress(AttributeError):  # Another thread has not finished making it.
                view = holder._view
                if view.allocation not in allocations:
                    continue
                # Once a Tensor has made its storage, that one counts in its place.
                counted = holder if holder._counter is not None else holder.storage
                if counted is holder:
                    holders.append(holder)
                if isinstance(holder, Tensor):
                    sizes[id(counted)] = min(view.nbytes, view.high - view.low)
    counts = Counter(holder._view.allocation for holder in holders)
    shown: dict[Allocation, int] = defaultdict(int)
    for holder in holders:
        allocation = holder._view.allocation
        if allocation.ref_count() == counts[allocation]:
            shown[allocation] += sizes.get(id(holder), holder._view.nbytes)
    return shown


def _total(lifetimes: list[Lifetime]) -> int:
    return sum(lifetime.nbytes for lifetime in lifetimes)


def _count(lifetimes: list[Lifetime]) -> str:
    return "1 allocation" if len(lifetimes) == 1 else f"{len(lifetimes)} allocations"
