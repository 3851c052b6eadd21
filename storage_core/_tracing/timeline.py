"""Turns records into Chrome trace events: a counter for each device, a slice for each transfer."""

from __future__ import annotations

import os
from collections import Counter
from typing import Any

from storage_core._tracing.records import Lifetime, Transfer


def events(
    lifetimes: list[Lifetime], transfers: list[Transfer], began: float, ended: float
) -> list[dict[str, Any]]:
    """Return the events between two moments, in order of time."""
    process = os.getpid()

    def event(phase: str, name: str, moment: float, **fields: object) -> dict[str, Any]:
        when = _microseconds(max(moment - began, 0))
        return {"ph": phase, "name": name, "ts": when, "pid": process, "tid": process, **fields}

    result = [event("M", "process_name", began, args={"name": "storage_core"})]
    live: Counter[str] = Counter()
    for moment, memory, change in _changes(lifetimes, began, ended):
        live[memory] += change
        result.append(event("C", memory, moment, args={"bytes": live[memory]}))
    for source, target, nbytes, start, end, thread, site in transfers:
        details = {"bytes": nbytes, "line": str(site)}
        fields = {"cat": "transfer", "tid": thread, "dur": _microseconds(end - start)}
        result.append(event("X", f"{source} to {target}", start, args=details, **fields))
    return sorted(result, key=lambda entry: entry["ts"])


def _changes(lifetimes: list[Lifetime], began: float, ended: float) -> list[tuple[float, str, int]]:
    """Return each step in memory, and a step of 0 at both ends so that a track spans the trace."""
    memories = sorted({lifetime.memory for lifetime in lifetimes})
    changes = [(moment, memory, 0) for moment in (began, ended) for memory in memories]
    for lifetime in lifetimes:
        changes.append((lifetime.began, lifetime.memory, lifetime.nbytes))
        if lifetime.ended is not None and lifetime.ended <= ended:
            changes.append((lifetime.ended, lifetime.memory, -lifetime.nbytes))
    return sorted(changes, key=lambda change: change[0])


def _microseconds(seconds: float) -> float:
    return round(seconds * 1e6, 3)
