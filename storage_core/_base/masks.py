"""Refuses masked values, which would otherwise become whatever lies beneath the mask."""

from __future__ import annotations

import sys

from storage_core.errors import InvalidArgumentError


def refuse_masked(data: object) -> None:
    """Raise if `data`, or anything in its nested lists and tuples, has a masked element."""
    ma = sys.modules.get("numpy.ma")
    # NumPy imports that module on first use, and no masked array exists before then.
    masked_array = getattr(ma, "MaskedArray", None)
    if ma is None or masked_array is None:
        return
    pending, seen = [data], set()
    while pending:
        item = pending.pop()
        if isinstance(item, masked_array) and ma.is_masked(item):
            raise InvalidArgumentError("A masked array would lose its mask. Pass its filled().")
        if isinstance(item, list | tuple) and id(item) not in seen:
            seen.add(id(item))
            # Looking at the types alone keeps a long list of numbers out of this Python loop.
            if any(issubclass(kind, (list, tuple, masked_array)) for kind in set(map(type, item))):
                pending += item
