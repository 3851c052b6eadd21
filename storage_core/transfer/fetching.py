"""Reads strided elements with NumPy, downloading little more than the elements themselves."""

from __future__ import annotations

import numpy as np

from storage_core import layout
from storage_core.dtypes import DType, NDArray
from storage_core.memory.allocation import Span, allocate
from storage_core.memory.place import SLOT_BYTES, host
from storage_core.memory.region import Region
from storage_core.transfer import routes

_LARGEST_READ = 2 * SLOT_BYTES
# A gap between elements is downloaded with them if it is smaller than this, to save a read.
_SMALL_GAP = 256


def fetch(result: NDArray, source: Region) -> None:
    """Download strided elements, halving the widest axis until little lies between them."""
    extent = source.extent()
    is_dense = layout.widest_gap(source.shape, source.strides) * result.itemsize < _SMALL_GAP
    if extent.nbytes <= _LARGEST_READ and (extent.nbytes <= 2 * result.nbytes or is_dense):
        with allocate(host(), extent.nbytes) as scratch:
            arrived = Span(scratch, 0, extent.nbytes)
            routes.download(arrived, extent, wait=True)
            result[...] = strided(arrived, source)
        return
    shape, strides = source.shape, source.strides
    axis = max(range(len(shape)), key=lambda axis: abs(strides[axis]) * (shape[axis] > 1))
    middle = shape[axis] // 2
    for first, half in zip((0, middle), np.split(result, [middle], axis), strict=True):
        fetch(half, source.at(first * strides[axis], half.shape, strides))


def bits(source: Region) -> DType:
    """Return a dtype of the same size that NumPy copies quickly and never alters."""
    itemsize = source.dtype.itemsize
    return np.dtype(f"u{itemsize}" if itemsize <= 8 else f"V{itemsize}")


def strided(extent: Span, source: Region) -> NDArray:
    """View host bytes that hold the extent of `source` with its shape and strides."""
    itemsize = source.dtype.itemsize
    first = -layout.extent(source.shape, source.strides)[0] * itemsize
    strides = [stride * itemsize for stride in source.strides]
    return np.ndarray(source.shape, bits(source), extent.memory(), first, strides)
