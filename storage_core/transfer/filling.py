"""Repeats one element over a range."""

from __future__ import annotations

import numpy as np

from storage_core.memory import ordering, staging
from storage_core.memory.allocation import Span
from storage_core.memory.region import as_array
from storage_core.transfer import routes

_SEED_BYTES = 64 * 1024


def repeat(target: Span, pattern: bytes) -> None:
    allocation, start, nbytes = target
    place, handle = allocation.place, allocation.block.handle
    if place.fill is not None and ordering.run(
        place.engine, target, None, place.fill.fill, handle, start, nbytes, pattern
    ):
        return
    if place.host_memory is not None:
        _repeat_on_host(target, pattern)
        return
    # Upload a little, then let the device double it.
    with staging.slot(place, min(nbytes, _SEED_BYTES)) as seed:
        _repeat_on_host(seed, pattern)
        routes.upload(target.part(0, seed.nbytes), seed, wait=False)
    done = seed.nbytes
    while done < nbytes:
        rest = target.part(done, done)
        routes.copy_disjoint(rest, target.part(0, rest.nbytes))
        done += rest.nbytes


def _repeat_on_host(target: Span, pattern: bytes) -> None:
    ordering.follow(None, target, write=True, replace=True)
    words = np.frombuffer(pattern, f"u{min(len(pattern), 8)}")
    array = as_array(target, words.dtype)
    for position, word in enumerate(words):
        array[position :: len(words)] = word
