"""Moves, converts and fills elements, by a backend's fast path or else by a NumPy fallback.

`operations` checks arguments and takes guards. The modules below it do neither, and are never
given an empty range or meta storage.
"""

from storage_core.transfer.operations import assign, clone, duplicate, fill

__all__ = ["assign", "clone", "duplicate", "fill"]
