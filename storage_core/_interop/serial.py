"""The bytes of a view as they leave the process: in a pickle, or as a hash for Dask."""

from __future__ import annotations

import numpy as np

from storage_core._base import dtypes, layout
from storage_core._base.fork import importing
from storage_core._base.layout import Axes
from storage_core._base.sizes import MIB
from storage_core._interop.arrays import to_array
from storage_core._interop.exportable import to_numpy
from storage_core._memory.view import StridedView
from storage_core._placement.access import while_reading
from storage_core._placement.spilling import is_clean

# Bounds the host copy of elements that are strided or on a device.
_PIECE_BYTES = 16 * MIB


def stored_form(view: StridedView) -> tuple[StridedView, Axes]:
    """Return the elements that must travel, and the strides that show them as `view` again.

    Elements with no gaps between them stay in memory order, so a transpose needs no copy.
    An axis that only repeats them travels once.
    """
    if not view.size:
        return view.at(0, (0,), (1,)), layout.c_strides(view.shape)
    distinct = view.without_repeats()
    if not layout.widest_gap(distinct.shape, view.strides):
        return view.extent(), view.strides
    packed = zip(view.strides, layout.c_strides(distinct.shape), strict=True)
    return distinct, tuple(new if old else 0 for old, new in packed)


def is_in_place(view: StridedView) -> bool:
    """Say whether `host_bytes` gives the memory itself, which would cost it any backing."""
    return view.allocation.context.is_host and view.is_contiguous and not is_clean(view.allocation)


def host_bytes(view: StridedView, *, copy: bool = False) -> memoryview:
    """Return the elements' bytes in logical order: the memory itself if possible, or a copy."""
    array = to_array(view) if is_in_place(view) and not copy else to_numpy(view)
    return array.reshape(-1).view(np.uint8).data


def fingerprint(view: StridedView) -> tuple[object, ...]:
    """Describe a view by its values, in the same way in every process."""
    with importing():
        import hashlib

    context, digest = view.allocation.context, hashlib.sha256()

    def read() -> None:
        for piece in view.pieces(_PIECE_BYTES):
            digest.update(host_bytes(piece))

    if view.size and not context.is_meta:
        while_reading(view, read)
    name = dtypes.name_of(view.dtype)
    return str(context.device), name, view.shape, view.readonly, digest.hexdigest()
