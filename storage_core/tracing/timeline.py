"""Turns records into Chrome trace events: a counter for each device, a slice for each transfer."""

from __future__ import annotations

import os
from collections import Counter
from typing import Any

from storage_core.tracing.records import Lease, Transfer


def events(
    leases: list[Lease], transfers: list[Transfer], began: float, ended: float
) -> list[dict[str, Any]]:
    """Return the events between two moments, in order of time."""
    process = os.getpid()

    def event(phase: str, name: str, moment: float, **fields: object) -> dict[str, Any]:
        when = _microseconds(max(moment - began, 0))
        return {"ph": phase, "name": name, "ts": when, "pid": process, "tid": process, **fields}

    result = [event("M", "process_name", began, args={"name": "storage_core"})]
    live: Counter[str] = Counter()
    for moment, memory, change in _changes(leases, began, ended):
        live[memory] += change
        result.append(event("C", memory, moment, args={"bytes": live[memory]}))
    for source, target, nbytes, start, end, thread, site in transfers:
        details = {"bytes": nbytes, "line": str(site)}
        fields = {"cat": "transfer", "tid": thread, "dur": _microseconds(end - start)}
        result.append(event("X", f"{source} to {target}", start, args=details, **fields))
    return sorted(result, key=lambda entry: entry["ts"])


def _changes(leases: list[Lease], began: float, ended: float) -> list[tuple[float, str, int]]:
    """Return each step in memory, and a step of 0 at both ends so that a track spans the trace."""
    memories = sorted({lease.memory for lease in leases})
    changes = [(moment, memory, 0) for moment in (began, ended) for memory in memories]
    for lease in leases:
        changes.append((lease.began, lease.memory, lease.nbytes))
        if lease.ended is not None and lease.ended <= ended:
            changes.append((lease.ended, lease.memory, -lease.nbytes))
    return sorted(changes, key=lambda change: change[0])


def _microseconds(seconds: float) -> float:
    return round(seconds * 1e6, 3)
