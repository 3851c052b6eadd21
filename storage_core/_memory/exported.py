"""Dropped blocks that another library has had, whose work may run on streams that we never saw.

Only a wait for the whole device shows that such a block is idle. That wait is slow, so several
blocks share one.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from storage_core._base.sizes import MIB
from storage_core._device.context import DeviceContext
from storage_core._device.streams import StreamEvent
from storage_core._memory.block import Block

# How many blocks of one size wait together, and how much cache they may take for it.
_PER_WAIT = 12
_MOST_BYTES = 256 * MIB


class ExportedBlocks:
    """Those of one pool. `users` lists the devices that can reach its memory."""

    def __init__(self, users: Callable[[], list[DeviceContext]]) -> None:
        self._users = users
        self._events: dict[DeviceContext, StreamEvent] = {}
        self._sizes: Counter[int] = Counter()

    def add(self, block: Block) -> int:
        """Make a block wait for its devices, and return how large a cache lets others join it."""
        if not self._unfinished():
            self._sizes.clear()
        for context in self._users():
            device = context.all_streams
            if device is not None:
                event = self._events[context] = device.current_event()
                block.pending = {**(block.pending or {}), (0, block.size, True, device): event}
                block.stream = None
        block.exported = False  # Only now, in case Ctrl-C sends the block round again.
        self._sizes[block.size] += 1
        return min(_PER_WAIT * block.size, _MOST_BYTES)

    def wait_if_due(self, size: int, is_cache_full: bool) -> bool:
        """Wait for the devices if that is better than a new block of `size`, and say if so."""
        is_due = is_cache_full or self._sizes.get(size, 0) >= _PER_WAIT
        contexts = self._unfinished() if is_due else []
        for context in contexts:
            context.synchronize()
        return bool(contexts) and not self._unfinished()

    def _unfinished(self) -> list[DeviceContext]:
        events = self._events.copy()
        return [context for context, event in events.items() if not event.is_known_done()]
