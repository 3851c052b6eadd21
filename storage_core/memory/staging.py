"""Host memory for data on its way to or from a device, in a fixed number of slots.

A transfer holds one slot at a time, so transfers cannot deadlock over them. It may give the slot
back with a copy still running, which is how the next chunk overlaps with that copy.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from queue import SimpleQueue

from storage_core.memory.allocation import Span, allocate_pinned
from storage_core.memory.block import Mark
from storage_core.memory.place import SLOT_BYTES, Place


def block_size(device: Place, nbytes: int) -> int:
    """Give all large or pinned scratch one size, so that it is found in the cache."""
    is_small = device.pinned_pool is None and nbytes <= SLOT_BYTES // 8
    return nbytes if is_small else SLOT_BYTES


@contextmanager
def slot(device: Place, nbytes: int) -> Iterator[Span]:
    """Lend up to `SLOT_BYTES` of idle host memory, pinned if the device can pin."""
    nbytes = min(nbytes, SLOT_BYTES)
    device.engine.queue()  # Raises in a forked child, where a slot might never come back.
    taken: list[tuple[Mark, ...]] = []
    try:
        # One C call takes the slot and notes it, so that Ctrl-C cannot lose it in between.
        taken.extend(map(SimpleQueue.get, [device.slots]))
        for mark in taken[0]:
            mark.fence.wait()
        with allocate_pinned(device, block_size(device, nbytes)) as allocation:
            try:
                yield Span(allocation, 0, nbytes)
            finally:
                taken[0] = allocation.block.marks
    finally:
        if taken:
            device.slots.put(taken[0])
