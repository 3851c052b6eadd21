"""Shows host memory to NumPy, as arrays that keep it alive."""

from __future__ import annotations

from pickle import PickleBuffer
from typing import Any

import numpy as np

from storage_core._base.dtypes import NDArray
from storage_core._interop import export_index
from storage_core._interop.export_index import ExportBase
from storage_core._memory.ordering import wait_for
from storage_core._memory.view import StridedView
from storage_core._placement.returning import use

_ndarray = np.ndarray


class ArrayInterface:
    """Shows NumPy memory at an address, and becomes the array's base, which keeps `kept` alive."""

    __slots__ = ("__array_interface__", "kept")

    def __init__(self, interface: dict[str, Any], *kept: object) -> None:
        self.__array_interface__ = interface
        self.kept = kept


def to_array(view: StridedView) -> NDArray:
    """Return host memory as an array that owns it, once the work pending on it has finished."""
    allocation = view.allocation
    if not allocation.context.is_host:
        view.require_host()
    tokens = allocation.token(), allocation.export_token()
    if allocation.residency is not None:
        use(allocation, not view.readonly)
    block, memory = allocation.block, allocation.memory()
    strides = None if view.is_contiguous else [step * view.itemsize for step in view.strides]
    # Given the memoryview itself, NumPy could skip `base` and refer to an array beneath it.
    buffer: Any = PickleBuffer(memory.toreadonly() if view.readonly else memory)
    start = view.start if view.nbytes else 0
    base = ExportBase(view.get_shape(), view.dtype, buffer, start, strides)
    base.allocation = allocation
    base.tokens = tokens
    if block.pinned_for is not None and block.arrays is not None:
        block.pinned_for.require_usable()  # A forked child may not have these pages.
        block.arrays.add(base, view.low, view.high)
        if block.pinned_for.dlpack is not None:
            block.exported = True  # torch may start an upload from it, and let go of the array.
    if block.pending is not None:
        wait_for(None, view, write=not view.readonly, replace=False)
    # External memory is not indexed by address, since two imports of it share no guards.
    if block.needs_index and not block.external:
        export_index.remember(view, allocation.address())
    return base.view(_ndarray)
