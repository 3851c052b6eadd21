"""Finds how many cores and how much memory this process may use."""

from __future__ import annotations

import math
import os
from pathlib import Path

THREADS_VARIABLE = "STORAGE_CORE_NUM_THREADS"

# A container sees its own control group here, and is throttled or killed beyond these limits.
CGROUP = Path("/sys/fs/cgroup")


def thread_count(most: int) -> int:
    """Return how many threads may share a job, counting the caller's."""
    setting = os.environ.get(THREADS_VARIABLE, "").strip()
    if not setting:
        return min(_usable_cores(), most)
    if not (setting.isdecimal() and 1 <= int(setting) <= most):
        raise ValueError(
            f"{THREADS_VARIABLE} is {setting!r}, but must be a whole number from 1 to {most}. "
            "Unset it to use every core that the process may run on."
        )
    return int(setting)


def total_bytes() -> int | None:
    """Return the size of the machine's memory or the container's share, or None if unknown."""
    sizes = _cgroup_limit("memory.max")
    try:
        sizes.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    except (ValueError, OSError):
        return min(sizes, default=None)
    return min((size for size in sizes if size > 0), default=None)


def _usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    match _cgroup_limit("cpu.max"):
        case [quota, period]:
            return min(cores or 1, math.ceil(quota / period))
        case _:
            return cores or 1


def _cgroup_limit(name: str) -> list[int]:
    """Return the numbers of one limit: none where it is absent or reads "max"."""
    try:
        return [int(word) for word in (CGROUP / name).read_text().split()]
    except (OSError, ValueError):
        return []
