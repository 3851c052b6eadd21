"""Typed, strided elements in an allocation: what a Storage, a Tensor and an import all come to."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from storage_core import layout
from storage_core.dtypes import DType, NDArray
from storage_core.errors import DeviceMismatchError, MetaStorageError, ReadOnlyError
from storage_core.memory.allocation import Allocation, Span


class Region(NamedTuple):
    """Elements whose first is at byte `start`. Strides count elements."""

    allocation: Allocation
    start: int
    dtype: DType
    shape: layout.Axes
    strides: layout.Axes
    readonly: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size of the elements when packed."""
        return self.size * self.dtype.itemsize

    @property
    def is_contiguous(self) -> bool:
        return layout.is_contiguous(self.shape, self.strides)

    @property
    def runs_backwards(self) -> bool:
        axes = zip(self.shape, self.strides, strict=True)
        return 0 not in self.shape and any(length > 1 and stride < 0 for length, stride in axes)

    def extent(self) -> Span:
        """Return the bytes from the lowest element to the end of the highest."""
        itemsize = self.dtype.itemsize
        if self.strides == (1,):
            return Span(self.allocation, self.start, self.shape[0] * itemsize)
        low, high = layout.extent(self.shape, self.strides)
        return Span(self.allocation, self.start + low * itemsize, (high - low) * itemsize)

    def at(self, offset: int, shape: layout.Axes, strides: layout.Axes) -> Region:
        """Return other elements of the allocation, `offset` elements on."""
        start = self.start + offset * self.dtype.itemsize
        return Region(self.allocation, start, self.dtype, shape, strides, self.readonly)

    def pieces(self, nbytes: int) -> Iterator[Region]:
        """Cut the elements, in logical order, into parts of at most `nbytes` when packed."""
        shape, strides = layout.simplify(self.shape, self.strides)
        for piece in layout.pieces(shape, strides, nbytes // self.dtype.itemsize):
            yield self.at(*piece)

    def require_values(self) -> None:
        if self.allocation.place.is_meta:
            raise MetaStorageError(
                "Meta storage has a size and no values, so it cannot be read or moved to a real "
                "device. Allocate on that device instead."
            )

    def require_writable(self) -> None:
        if self.readonly:
            raise ReadOnlyError("The storage is read-only. Write to a clone() of it instead.")

    def require_host(self) -> None:
        self.require_values()
        place = self.allocation.place
        if not place.is_host:
            raise DeviceMismatchError(
                f"The memory is on {place.device}, where the host cannot reach it. "
                "Copy it with cpu() or to_numpy(), or use native() in a kernel."
            )


def as_array(span: Span, dtype: DType) -> NDArray:
    """View host bytes for the length of one operation: the array does not own the allocation."""
    return np.frombuffer(span.memory(), dtype)
