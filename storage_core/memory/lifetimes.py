"""Keeps memory valid while the finalizers of a dead reference cycle run.

The collector calls every finalizer of a cycle, and clears the weak references to its members, in
no set order and before it frees any of them. One of those finalizers may still use a Storage, or
keep it for good. So no memory is given up by anything that the collector can see. It can see
neither a NumPy array nor what the array holds, which both tools here rely on.
"""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np

from storage_core.dtypes import NDArray

new_token = np.empty(0).view
"""Make an object whose weak references stay valid until it is really freed."""


class Lease(weakref.ref[NDArray]):
    """A weak reference to the token of the allocation that has `block`.

    Its callback hands it to the pool. The block holds it, since a dead reference calls nothing.
    """

    __slots__ = ("block",)

    block: Any


def hidden_from_collector(*objects: object) -> NDArray:
    """Return a holder that keeps `objects` from being finalized until it is really freed.

    Its `item()` gives them back. A cycle that passes through the holder is never collected.
    """
    holder = np.empty((), object)
    holder[()] = objects
    return holder
