"""Finds how many cores and how much memory this process may use."""

from __future__ import annotations

import math
import os
import sys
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
    sizes = [*_cgroup_limit("memory.max"), _physical_bytes()]
    return min((size for size in sizes if size > 0), default=None)


def _physical_bytes() -> int:
    """Return the size of the machine's memory, or 0 if the system does not say."""
    if hasattr(os, "sysconf"):
        try:
            return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        except (ValueError, OSError):
            return 0
    if sys.platform == "win32":
        import ctypes

        # A MEMORYSTATUSEX begins with its own size, and has the total in its second 64 bits.
        status = (ctypes.c_uint64 * 8)(64)
        return status[1] if ctypes.windll.kernel32.GlobalMemoryStatusEx(status) else 0
    return 0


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
