"""What every format makes of a header: an Entry for each tensor.

Whoever makes an Entry has checked that its elements lie within its source.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from storage_core._base.dtypes import DType, NDArray
from storage_core._base.layout import MAX_AXES, Axes, simplify
from storage_core._checkpoint.sources.base import Source
from storage_core._checkpoint.text import quoted
from storage_core.errors import FileFormatError

# An empty tensor's other axes must stay indexable as the widest dtype that it may be converted to.
_MOST_ELEMENTS = sys.maxsize // 16

Decoder: TypeAlias = Callable[[NDArray], NDArray]
"""Turns flat bytes that are whole blocks into flat float32 values."""
Fix: TypeAlias = Callable[[NDArray], object]
"""Changes flat elements in place, from how they are stored to what they mean."""


class Encoding(NamedTuple):
    """A way to store elements that is no dtype of ours: `elements` of them in each `nbytes`.

    Attributes:
        decoder: Returns the function that decodes it, or raises if that cannot be had.
        problem: Why such a tensor cannot be loaded at all. It never blocks the others.
        candidates: The dtypes that it may be, if the file does not say. A target settles which.
    """

    name: str
    elements: int = 1
    nbytes: int = 1
    decoder: Callable[[], Decoder] | None = None
    problem: str | None = None
    candidates: tuple[str, ...] = ()


FP4 = Encoding("F4", 2, 1)
"""E2M1 codes, two in a byte with the low nibble first."""


class ScaledAxis(NamedTuple):
    """An axis of a whole weight. Each `block` steps along it are one step through its grid."""

    stride: int
    block: int
    grid_stride: int


class Scaling(NamedTuple):
    """The scales that multiply a weight. But for `is_odd`, it is the same for every slice.

    Attributes:
        start: The first byte of the whole weight.
        axes: Those longer than one, from the widest stride down.
        second: The scale of these scales, which multiplies them unless it `divides`.
        is_odd: Whether a slice of FP4 begins in the high nibble of its first byte.
    """

    grid: Entry
    start: int
    axes: tuple[ScaledAxis, ...]
    second: Scaling | None = None
    divides: bool = False
    is_odd: bool = False


class Entry(NamedTuple):
    """Elements in a source, the first of them at byte `start`.

    Attributes:
        nbytes: Their size when packed.
        dtype: None if they have an `encoding` instead.
        strides: In elements, or None for C order.
        skips_rows: Whether this is a slice whose gaps are whole rows, which are not to be read.
        scaling: What to multiply them by. No format sets this: a load does, if it is to decode.
    """

    source: Source
    start: int
    nbytes: int
    dtype: DType | None
    shape: Axes
    encoding: Encoding | None = None
    strides: Axes | None = None
    fixes: tuple[Fix, ...] = ()
    skips_rows: bool = False
    scaling: Scaling | None = None


@dataclass(frozen=True, slots=True)
class Leaf:
    """Where the tensor `name` stands in a saved tree, and whether it was a NumPy array.

    Attributes:
        was: "bytes", "list" or "tuple" for a plain value that was too long to record.
    """

    name: str
    is_array: bool = False
    was: str | None = None


@dataclass(frozen=True, slots=True)
class Repeated:
    """A plain value of a saved tree that is also stored as the tensor `name`."""

    name: str
    value: Any


class Header(NamedTuple):
    """All that one file says about itself.

    Attributes:
        metadata: Returns it. That may take memory which a load does not need.
        split: This file's number from 0, and how many files its checkpoint has.
        tree: Returns what was saved, with a Leaf for each tensor. A load changes none of it, and
            adds the tensors that it lacks. None if the file is flat.
        record: Returns the record of a tree that we saved, which may span other shards too.
    """

    format: str
    entries: dict[str, Entry]
    metadata: Callable[[], dict[str, Any]] = dict
    split: tuple[int, int] = (0, 1)
    tree: Callable[[], Any] | None = None
    record: Callable[[], str | None] = lambda: None


def sources_of(entry: Entry) -> list[Source]:
    """List every source that reading an entry touches."""
    sources, scaling = [entry.source], entry.scaling
    while scaling is not None:
        sources.append(scaling.grid.source)
        scaling = scaling.second
    return sources


def is_packed(entry: Entry) -> bool:
    """Say whether the elements follow each other in C order."""
    return entry.strides is None or simplify(entry.shape, entry.strides)[1] in ((), (1,))


def moved(entry: Entry, elements: int) -> Entry:
    """Begin some elements further on. Of the encoded tensors, only scaled FP4 can."""
    if entry.dtype is not None:
        return entry._replace(start=entry.start + elements * entry.dtype.itemsize)
    assert entry.scaling is not None
    nbytes, odd = divmod(entry.scaling.is_odd + elements, 2)
    return entry._replace(
        start=entry.start + nbytes, scaling=entry.scaling._replace(is_odd=odd > 0)
    )


def stored_shape(part: Entry) -> Axes:
    """Return the shape of a scaled part's codes. A row of FP4 is all the bytes that it touches."""
    if part.encoding is None:
        return part.shape
    assert part.scaling is not None
    assert part.strides is not None
    last = part.scaling.is_odd + (part.shape[-1] - 1) * part.strides[-1]
    return (*part.shape[:-1], last // 2 + 1)


def swap_bytes(elements: NDArray) -> None:
    """The Fix for big-endian data. The two parts of a complex number keep their order."""
    width = elements.itemsize // (2 if elements.dtype.kind == "c" else 1)
    elements.view(f"u{width}").byteswap(inplace=True)


def are_sizes(value: object, most: int) -> bool:
    """Say whether `value` lists up to `most` integers that are not negative."""
    return (
        isinstance(value, list | tuple)
        and len(value) <= most
        and all(type(size) is int and 0 <= size < 2**64 for size in value)
    )


def checked_shape(shape: Any) -> Axes:
    if not are_sizes(shape, MAX_AXES):
        raise FileFormatError(
            f"has the shape {quoted(shape)}, which is not a list of up to {MAX_AXES} lengths."
        )
    if math.prod(filter(None, shape)) > _MOST_ELEMENTS:
        raise FileFormatError(f"has the shape {quoted(shape)}, whose size is too large to index.")
    return tuple(shape)


@contextmanager
def about_tensor(name: str) -> Iterator[None]:
    """Put the tensor's name before the cause of a refusal."""
    try:
        yield
    except FileFormatError as error:
        raise FileFormatError(f"tensor {quoted(name)} {error}") from None
