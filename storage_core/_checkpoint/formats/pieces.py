"""A tensor in pieces: blocks that tile it exactly, each anywhere in any file.

Its Entry has `Pieces` as its source, which stands for a file that holds the whole tensor in C
order. So it is sliced and decoded like any other. Where an element lies in that file tells its
index, and so which pieces a slice needs. No other piece is ever opened.
"""

from __future__ import annotations

import functools
import math
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from storage_core._base import layout
from storage_core._base.dtypes import DType, NDArray
from storage_core._base.layout import Axes
from storage_core._checkpoint.formats.checksums import Checked
from storage_core._checkpoint.formats.entries import Entry, sources_of
from storage_core._checkpoint.formats.zips import for_each
from storage_core._checkpoint.sources.base import Source
from storage_core._checkpoint.text import printable, quoted
from storage_core._memory.view import StridedView
from storage_core.errors import FileFormatError


class Block(NamedTuple):
    """The elements of a tensor from index `offset` on."""

    offset: Axes
    shape: Axes


class Cut(NamedTuple):
    """What a slice takes of one piece.

    Attributes:
        first: The index in the piece of the first element.
        place: Where the elements lie in the slice.
    """

    piece: Block
    first: Axes
    place: Block


class Walk(NamedTuple):
    """The axis of a slice that takes every `step`-th element along an `axis` of the whole."""

    axis: int
    step: int


def fits(block: Block, shape: Axes) -> bool:
    """Say whether a block has no element outside a tensor."""
    if not len(block.offset) == len(block.shape) == len(shape):
        return False
    return 0 in block.shape or all(o + n <= end for o, n, end in zip(*block, shape, strict=True))


def flaw(shape: Axes, blocks: Sequence[Block]) -> str | None:
    """Say why the blocks do not hold each element of a tensor exactly once, if they do not."""
    for offset, lengths in (block for block in blocks if not fits(block, shape)):
        return f"has the shape {shape}, and no room for a block {lengths} at {offset}"
    count, covered = math.prod(shape), sum([math.prod(block.shape) for block in blocks])
    # Comparing all pairs would be quadratic. Instead each boundary moves to a random place, where
    # the volumes add up only for an exact tiling, but for a chance of 2**-58.
    moved = [defaultdict[int, int](lambda: secrets.randbits(64)) for _ in shape]

    def volume(block: Block) -> int:
        return math.prod([at[o + n] - at[o] for at, o, n in zip(moved, *block, strict=True)])

    whole = Block((0,) * len(shape), shape)
    if covered == count and (len(blocks) < 2 or sum(map(volume, blocks)) == volume(whole)):
        return None
    fault = "leave a gap" if covered < count else "overlap"
    return (
        f"has the shape {shape}, and its blocks {fault}: they hold {covered} elements of {count}, "
        f"and start at {quoted(sorted(block.offset for block in blocks))}"
    )


def assemble(
    index: Source,
    name: str,
    dtype: DType,
    shape: Axes,
    blocks: Sequence[Block],
    opener: Callable[[Block], Entry],
) -> Entry:
    """Describe the tensor `name` of `index`, given its blocks and how to open each."""
    if cause := flaw(shape, blocks):
        raise FileFormatError(f"tensor {quoted(name)} {cause}. A file is missing or damaged.")
    source = Pieces(index, name, dtype, shape, [b for b in blocks if all(b.shape)], opener)
    return Entry(source, 0, source.size, dtype, shape)


class Pieces(Source):
    """The bytes that a tensor would have in one piece. Whoever opens a piece's file closes it."""

    def __init__(
        self,
        index: Source,
        tensor: str,
        dtype: DType,
        shape: Axes,
        blocks: list[Block],
        opener: Callable[[Block], Entry],
    ) -> None:
        self.name, self.size = index.name, math.prod(shape) * dtype.itemsize
        self.read_like(index)
        self._tensor, self._dtype, self._shape = tensor, dtype, shape
        self._strides = layout.c_strides(shape)
        self._blocks, self._opener, self._opened = blocks, opener, dict[Block, Entry]()

    def open(self, block: Block) -> Entry:
        """Read the header of a piece, once."""
        if block not in self._opened:
            entry = self._opener(block)
            if entry.dtype is not self._dtype or entry.shape != block.shape:
                raise FileFormatError(
                    f"{printable(entry.source.name)}: a piece of tensor {quoted(self._tensor)} is "
                    f"{entry.dtype} {entry.shape}, and {printable(self.name)} lists "
                    f"{self._dtype} {block.shape}. They are not of one checkpoint."
                )
            self._opened.setdefault(block, entry)
        return self._opened[block]

    def needed_by(self, entry: Entry) -> list[Block]:
        """List the pieces that reading `entry`, or any slice of it, may touch."""
        found = self._cuts(entry)
        return self._blocks if found is None else [cut.piece for cut in found[1]]

    def split(self, entry: Entry) -> list[tuple[Entry, Block]] | None:
        """Return a slice of each piece that `entry` needs, and where in `entry` it belongs.

        None means that `entry` is to be decoded or was reshaped, and so needs `read_into`.
        """
        found = self._cuts(entry)
        return found and [(self._slice(cut, found[0]), cut.place) for cut in found[1]]

    def read_into(self, buffers: list[memoryview], position: int) -> None:
        first, skipped = divmod(position, self._dtype.itemsize)
        nbytes = skipped + sum(map(len, buffers))
        values = np.empty(-(-nbytes // self._dtype.itemsize), self._dtype)
        done = 0
        while done < len(values):
            box = self._largest_box(first + done, len(values) - done)
            target = values[done : (done := done + math.prod(box.shape))].reshape(box.shape)
            for piece, place in self.split(box) or ():
                target[tuple(slice(o, o + n) for o, n in zip(*place, strict=True))] = _read(piece)
        data = values.view(np.uint8).data[skipped:]
        for buffer in buffers:
            buffer[:], data = data[: len(buffer)], data[len(buffer) :]

    def require_unchanged(self) -> None:
        for entry in list(self._opened.values()):
            entry.source.require_unchanged()

    def _largest_box(self, first: int, most: int) -> Entry:
        """Describe up to `most` consecutive elements that are a slice of the tensor."""
        shape: Axes = ()
        for axis, stride in enumerate(self._strides):
            if first % stride == 0 and stride <= most:
                length = self._shape[axis]
                rows = min(most // stride, length - first // stride % length)
                shape = (rows, *self._shape[axis + 1 :])
                break
        size = self._dtype.itemsize
        return Entry(self, first * size, math.prod(shape) * size, self._dtype, shape)

    def _cuts(self, entry: Entry) -> tuple[list[Walk | None], list[Cut]] | None:
        if entry.dtype is not self._dtype or entry.encoding or entry.scaling or entry.fixes:
            return None
        if not entry.nbytes:
            return [], []
        start = entry.start // self._dtype.itemsize
        index = [start // s % n for s, n in zip(self._strides, self._shape, strict=True)]
        steps = entry.strides or layout.c_strides(entry.shape)
        walks = [self._walk(s) if n > 1 else None for n, s in zip(entry.shape, steps, strict=True)]
        cut = functools.partial(_cut, index, walks, entry.shape)
        cuts = list(filter(None, map(cut, self._blocks)))
        is_slice = sum([math.prod(each.place.shape) for each in cuts]) == math.prod(entry.shape)
        return (walks, cuts) if is_slice else None

    def _walk(self, stride: int) -> Walk:
        axis = next(axis for axis, whole in enumerate(self._strides) if whole <= abs(stride))
        return Walk(axis, stride // self._strides[axis])

    def _slice(self, cut: Cut, walks: list[Walk | None]) -> Entry:
        piece, shape, size = self.open(cut.piece), cut.place.shape, self._dtype.itemsize
        strides = piece.strides or layout.c_strides(piece.shape)
        offset = sum([place * stride for place, stride in zip(cut.first, strides, strict=True)])
        steps = tuple([strides[walk.axis] * walk.step if walk else 1 for walk in walks])
        row, source = piece.shape[1:], piece.source
        if type(source) is Checked and layout.widest_gap(shape, steps):
            source = source.unchecked  # It will not all be read, so its CRC would be in vain.
        return piece._replace(
            source=source,
            start=piece.start + offset * size,
            nbytes=math.prod(shape) * size,
            shape=shape,
            strides=steps,
            skips_rows=shape[-len(row) :] == row,
        )


def _cut(index: list[int], walks: list[Walk | None], shape: Axes, piece: Block) -> Cut | None:
    """Intersect a piece with the slice of `shape` whose first element has this `index`."""
    first = [place - offset for place, offset in zip(index, piece.offset, strict=True)]
    offset, lengths = [0] * len(shape), list(shape)
    for number, walk in enumerate(walks):
        if walk is not None:
            axis, step = walk
            # The distances from the first element to the piece's near and far edge.
            near, far = -first[axis], piece.shape[axis] - 1 - first[axis]
            near, far = (near, far) if step > 0 else (-far, -near)
            offset[number] = max(-(-near // abs(step)), 0)
            lengths[number] = min(far // abs(step) + 1, shape[number]) - offset[number]
            if lengths[number] <= 0:
                return None
            first[axis] += offset[number] * step
    if not all(0 <= place < length for place, length in zip(first, piece.shape, strict=True)):
        return None
    return Cut(piece, tuple(first), Block(tuple(offset), tuple(lengths)))


def _read(entry: Entry) -> NDArray:
    """Read a slice that runs forwards."""
    assert entry.dtype is not None
    strides, size = entry.strides or (), entry.dtype.itemsize
    stored = np.empty(layout.extent(entry.shape, strides)[1], entry.dtype)
    entry.source.read_into([stored.view(np.uint8).data], entry.start)
    for fix in entry.fixes:
        fix(stored)
    return np.ndarray(entry.shape, entry.dtype, stored, 0, [stride * size for stride in strides])


def open_needed(entries: dict[str, Entry]) -> None:
    """Check the pieces that these entries need, and replace each that lies in one by its slice."""
    some = [(n, e) for n, e in entries.items() if e.scaling or type(e.source) is Pieces]
    pieced = [(name, e, s) for name, e in some for s in sources_of(e) if type(s) is Pieces]
    needed = [(source, block) for _, entry, source in pieced for block in source.needed_by(entry)]
    if needed:
        for_each(needed[0][0], needed, lambda each: each[0].open(each[1]))
    for name, entry, source in pieced:
        if len(slices := source.split(entry) or []) == 1:
            entries[name] = slices[0][0]


def split_jobs(jobs: Iterable[tuple[Entry, StridedView]]) -> Iterator[tuple[Entry, StridedView]]:
    """Have each piece read straight into its block of the target."""
    for job in jobs:
        entry, target = job
        slices = entry.source.split(entry) if type(entry.source) is Pieces else None
        if slices is None:
            yield job
        else:
            yield from [(piece, target.piece(*place, target.strides)) for piece, place in slices]
