"""StridedView: typed elements in an allocation. A Storage, a Tensor and an import are each one.

A view never changes, and whoever makes one has checked that it lies within its allocation.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from storage_core._base import cython, dtypes, layout
from storage_core._base.dtypes import DType, NDArray, size_of
from storage_core._base.layout import Axes, c_strides, simplify_pair
from storage_core._memory.allocation import Allocation
from storage_core.errors import (
    DeviceMismatchError,
    InvalidArgumentError,
    MetaStorageError,
    ReadOnlyError,
)

BYTE = dtypes.resolve("uint8")
_UNIT_STRIDE = (1,)


@cython.no_gc
@cython.freelist(8)
@cython.cclass
class StridedView:
    """Made by `flat_view`, `packed_view` and `strided_view`.

    Attributes:
        start: The byte offset of the first element in the allocation.
        lengths: The shape, or None for a flat view, which saves each Storage a tuple.
        strides: In elements.
        nbytes: The size of the elements when packed.
        low: The offset of the lowest byte of any element, and `high` the end of the highest.
            Guards and stream order cover this whole range.
        is_contiguous: Whether the elements are packed in C order.
    """

    __slots__ = (
        "allocation",
        "dtype",
        "high",
        "is_contiguous",
        "itemsize",
        "lengths",
        "low",
        "nbytes",
        "readonly",
        "start",
        "strides",
    )

    allocation: Allocation
    dtype: DType
    itemsize: int
    lengths: Axes | None
    strides: Axes
    start: int
    low: int
    high: int
    nbytes: int
    is_contiguous: bool
    readonly: bool

    @property
    def shape(self) -> Axes:
        return self.get_shape()

    def get_shape(self) -> Axes:
        """Compiled code calls a method directly, but must look a property up."""
        lengths = self.lengths
        return (self.nbytes // self.itemsize,) if lengths is None else lengths

    @property
    def size(self) -> int:
        return self.nbytes // self.itemsize

    @property
    def runs_backwards(self) -> bool:
        """Whether any axis steps towards lower addresses."""
        return self.low < self.start

    def at(self, offset: int, shape: Axes, strides: Axes) -> StridedView:
        """Return other elements of the allocation, `offset` elements on."""
        start = self.start + offset * self.itemsize
        return strided_view(self.allocation, start, self.dtype, shape, strides, self.readonly)

    def with_readonly(self, readonly: bool) -> StridedView:
        return strided_view(
            self.allocation, self.start, self.dtype, self.shape, self.strides, readonly
        )

    def moved_to(self, allocation: Allocation) -> StridedView:
        """Return the same elements of a copy of the allocation."""
        return strided_view(allocation, self.start, self.dtype, self.shape, self.strides, False)

    def without_repeats(self) -> StridedView:
        """Shorten to one element each axis whose stride is zero."""
        axes = zip(self.shape, self.strides, strict=True)
        return self.at(0, tuple([length if step else 1 for length, step in axes]), self.strides)

    def extent(self) -> StridedView:
        """Return a flat view from the lowest element to the highest."""
        count = (self.high - self.low) // self.itemsize
        return flat_view(self.allocation, self.low, count, self.dtype, self.readonly)

    def part(self, offset: int, most: int, dtype: DType = BYTE) -> StridedView:
        """Return up to `most` bytes of a contiguous view, from byte `offset` on, as `dtype`."""
        count = min(most, self.nbytes - offset) // dtype.itemsize
        return flat_view(self.allocation, self.start + offset, count, dtype, self.readonly)

    def pieces(self, nbytes: int) -> Iterator[StridedView]:
        """Cut the elements, in logical order, into parts of at most `nbytes` when packed."""
        shape, strides = layout.simplify(self.shape, self.strides)
        for index, lengths in layout.pieces(shape, nbytes // self.itemsize):
            yield self.piece(index, lengths, strides)

    def piece(self, index: Axes, lengths: Axes, strides: Axes) -> StridedView:
        """Return the block of `lengths` whose first element has this `index`."""
        offset = sum([place * stride for place, stride in zip(index, strides, strict=True)])
        return self.at(offset, lengths, strides)

    def distance_from(self, other: StridedView) -> int | None:
        """Return how many bytes after `other` this view begins if they overlap, or else None.

        External memory is compared by address, since two imports may be of the same array.
        """
        mine, theirs = self.allocation, other.allocation
        shift = 0
        if mine is not theirs:
            if not (mine.block.external or theirs.block.external):
                return None
            if mine.context is not theirs.context:
                return None
            (space, first), (other_space, other_first) = mine.position(), theirs.position()
            if space != other_space:
                return None
            shift = first - other_first
        distance = shift + (self.low - other.low)
        return distance if self.low - self.high < distance < other.high - other.low else None

    def memory(self) -> memoryview:
        """Return the bytes from `low` to `high`, if the host can address them."""
        return self.allocation.memory()[self.low : self.high]

    def unowned_array(self, dtype: DType) -> NDArray:
        """View host memory for the length of one operation: the array does not own it."""
        strides = [stride * self.itemsize for stride in self.strides]
        return np.ndarray(self.shape, dtype, self.memory(), self.start - self.low, strides)

    def require_values(self) -> None:
        if self.allocation.context.is_meta:
            raise MetaStorageError(
                "Meta storage has a size and no values, so it cannot be read or moved to a real "
                "device. Allocate on that device instead."
            )

    def require_writable(self) -> None:
        if self.readonly:
            raise ReadOnlyError("The storage is read-only. Write to a clone() of it instead.")
        if (
            not self.is_contiguous
            and 0 in self.strides
            and self.without_repeats().nbytes < self.nbytes
        ):
            raise InvalidArgumentError(
                f"Shape {self.shape} with strides {self.strides} shows one element in several "
                "places, so it cannot be written. Write to a clone() of it instead."
            )

    def require_host(self) -> None:
        context = self.allocation.context
        if not context.is_host:
            self.require_values()
            raise DeviceMismatchError(
                f"The memory is on {context.device}, where the host cannot reach it. "
                "Copy it with cpu() or to_numpy(), or use native() in a kernel."
            )


def flat_view(
    allocation: Allocation, start: int, count: int, dtype: DType, readonly: bool
) -> StridedView:
    """Make a view of `count` elements in a row, from byte `start` on."""
    view = StridedView()
    view.allocation = allocation
    view.dtype = dtype
    view.itemsize = itemsize = size_of(dtype)
    view.lengths = None
    view.strides = _UNIT_STRIDE
    view.start = view.low = start
    view.nbytes = nbytes = count * itemsize
    view.high = start + nbytes
    view.is_contiguous = True
    view.readonly = readonly
    return view


def packed_view(
    allocation: Allocation, start: int, count: int, dtype: DType, shape: Axes | None, readonly: bool
) -> StridedView:
    """Make a view of `count` elements in C order, in a `shape` that holds that many."""
    view = flat_view(allocation, start, count, dtype, readonly)
    if shape is not None and len(shape) != 1:
        view.lengths = shape
        view.strides = c_strides(shape)
    return view


def strided_view(
    allocation: Allocation, start: int, dtype: DType, shape: Axes, strides: Axes, readonly: bool
) -> StridedView:
    """Make a view with any strides, whose first element is at byte `start`."""
    count, below, above, is_contiguous = 1, 0, 1, True
    axis = len(shape)
    while axis:
        axis -= 1
        length = shape[axis]
        if length == 0:
            count, below, above, is_contiguous = 0, 0, 0, True
            break
        if length > 1:
            stride = strides[axis]
            if stride != count:
                is_contiguous = False
            if stride < 0:
                below += (length - 1) * stride
            else:
                above += (length - 1) * stride
            count *= length
    view = StridedView()
    view.allocation = allocation
    view.dtype = dtype
    view.itemsize = itemsize = size_of(dtype)
    view.lengths = shape
    view.strides = strides
    view.start = start
    view.low = start + below * itemsize
    view.high = start + above * itemsize
    view.nbytes = count * itemsize
    view.is_contiguous = is_contiguous
    view.readonly = readonly
    return view


def ranges_overlap(first: StridedView, second: StridedView) -> bool:
    """Say whether two views share a byte of one allocation, counting those between elements."""
    return first.allocation is second.allocation and max(first.low, second.low) < min(
        first.high, second.high
    )


def whole_of(allocation: Allocation) -> StridedView:
    """View the bytes that were asked for when the allocation was made."""
    nbytes, residency = allocation.block.requested, allocation.residency
    return flat_view(allocation, 0, nbytes if residency is None else residency.nbytes, BYTE, False)


def covers_allocation(view: StridedView) -> bool:
    """Say whether a view shows every byte of its allocation."""
    spans_it = view.low == 0 and view.high == whole_of(view.allocation).nbytes
    return spans_it and not layout.widest_gap(view.shape, view.strides)


def simplified(target: StridedView, source: StridedView) -> tuple[StridedView, StridedView]:
    """Give both ends one shape, with few axes, in the order of the target's memory."""
    shape, strides, source_strides = target.get_shape(), target.strides, source.strides
    if shape != source.get_shape():
        if target.is_contiguous:
            shape = source.shape
            strides = layout.c_strides(shape)
        else:
            source_strides = layout.c_strides(shape)
    shape, offset, strides, source_offset, source_strides = simplify_pair(
        shape, strides, source_strides
    )
    return target.at(offset, shape, strides), source.at(source_offset, shape, source_strides)
