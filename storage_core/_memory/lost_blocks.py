"""Gives back a block that Ctrl-C made a frame drop on its way to or from an allocation.

A pool counts a block as allocated while it has an `owner` and no `age`.
Only the pure Python build needs this, since compiled code does not stop for Ctrl-C.
"""

from __future__ import annotations

from typing import Any
from weakref import ref

from storage_core._memory.block import Block
from storage_core._memory.garbage import hide_from_collector


class _Watcher:
    """Keeps the fields of a block, and is finalized only once the block itself is gone.

    A finalizer on the block could run while another one, in the same collection, returns it too.
    """

    fields: dict[str, Any]
    pool: ref[Any] | None = None

    def __del__(self) -> None:
        pool = None if self.pool is None else self.pool()
        if pool is not None and self.fields["owner"] is not None and not self.fields["age"]:
            block = Block.__new__(Block)
            vars(block).update(self.fields)
            give_back_if_lost(block, pool)
            pool.give_back(block)


def give_back_if_lost(block: Any, pool: object) -> None:
    """Watch a block that `pool` counts as allocated. If this raises, the block is not watched."""
    watcher = _Watcher()
    block.watcher = hide_from_collector(watcher)
    watcher.fields, watcher.pool = vars(block), ref(pool)
