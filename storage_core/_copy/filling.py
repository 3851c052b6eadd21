"""Repeats one element over a view, with the backend's fill or else by copying."""

from __future__ import annotations

from storage_core._copy import staging, transfers
from storage_core._copy.strided import copy_strided
from storage_core._copy.transfers import submit
from storage_core._memory.view import StridedView

_SEED_BYTES = 64 * 1024


def repeat(target: StridedView, pattern: bytes) -> None:
    context = target.allocation.context
    if context.is_meta or not target.nbytes:
        return
    if not target.is_contiguous:
        _broadcast(target, pattern)
        return
    arguments = target.allocation.block.handle, target.start, target.nbytes, pattern
    if context.fill is None or not submit(context, target, None, context.fill.fill, arguments):
        _double(target, pattern)


def _broadcast(target: StridedView, pattern: bytes) -> None:
    """Fill one element of scratch memory, and copy that to every element."""
    with staging.scratch(target.allocation.context, target.itemsize) as scratch:
        repeat(scratch, pattern)
        element = scratch.part(0, target.itemsize, target.dtype)
        copy_strided(target, element.at(0, target.shape, (0,) * len(target.shape)), 0)


def _double(target: StridedView, pattern: bytes) -> None:
    """Write a little, and then let the device double it until the view is full."""
    context, done = (
        target.allocation.context,
        min(target.nbytes, _SEED_BYTES, staging.chunk_bytes()),
    )
    seed = pattern * (done // len(pattern))
    if context.host_memory is not None:
        transfers.prepare_for_host(target, None)
        target.memory()[:done] = seed
    else:
        with staging.host_buffer(context, done) as buffer:
            buffer.memory()[:] = seed
            transfers.upload(target.part(0, done), buffer, wait=False)
    while done < target.nbytes:
        rest = target.part(done, done)
        transfers.copy_disjoint(rest, target.part(0, rest.nbytes))
        done += rest.nbytes
