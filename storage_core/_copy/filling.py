"""Fills a view where the backend has no fill for it, by copying."""

from __future__ import annotations

from storage_core._copy import routes
from storage_core._copy.strided import copy_strided
from storage_core._memory import staging
from storage_core._memory.devices import host_context
from storage_core._memory.view import StridedView

_SEED_BYTES = 64 * 1024


def repeat(target: StridedView, pattern: bytes) -> None:
    if not target.is_contiguous:
        with staging.scratch(host_context(), target.itemsize) as scratch:
            scratch.memory()[:] = pattern
            element = scratch.part(0, target.itemsize, target.dtype)
            everywhere = element.at(0, target.shape, (0,) * len(target.shape))
            copy_strided(target, everywhere, routes.NON_BLOCKING)
        return
    # Write a little, and then let the device double it.
    context, done = target.allocation.context, min(target.nbytes, _SEED_BYTES)
    seed = pattern * (done // len(pattern))
    if context.host_memory is not None:
        routes.prepare_for_host(target, None)
        target.memory()[:done] = seed
    else:
        with staging.host_buffer(context, done) as buffer:
            buffer.memory()[:] = seed
            routes.upload(target.part(0, done), buffer, wait=False)
    while done < target.nbytes:
        rest = target.part(done, done)
        routes.copy_disjoint(rest, target.part(0, rest.nbytes))
        done += rest.nbytes
