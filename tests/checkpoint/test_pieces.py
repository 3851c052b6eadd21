"""Any basic slice of a tensor in pieces, however it was cut, is what NumPy makes of the whole."""

import io
import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, basic_indices

from storage_core._checkpoint import selecting
from storage_core._checkpoint.formats import pieces
from storage_core._checkpoint.formats.pieces import Block
from storage_core._checkpoint.reading import read_all
from storage_core._checkpoint.shards import Shards
from storage_core._interop.external import wrap_array

shapes = array_shapes(min_dims=0, max_dims=3, min_side=1, max_side=6)


def tiling(data, block):
    """Cut a block in two, and perhaps the halves too, along any axes."""
    axes = [axis for axis, length in enumerate(block.shape) if length > 1]
    if not axes or not data.draw(st.booleans()):
        return [block]
    axis = data.draw(st.sampled_from(axes))
    step = np.eye(len(block.shape), dtype=int)[axis]
    length = data.draw(st.integers(1, block.shape[axis] - 1))
    first = block.offset, block.shape - step * (block.shape[axis] - length)
    second = block.offset + step * length, block.shape - step * length
    halves = [Block(*(tuple(map(int, axes)) for axes in half)) for half in (first, second)]
    return [each for half in halves for each in tiling(data, half)]


def in_pieces(data, whole):
    """Return an entry whose pieces lie in either order, and the list of those that get opened."""
    opened = []

    def open_block(block):
        opened.append(block)
        values = whole[(*(slice(o, o + n) for o, n in zip(*block, strict=True)), ...)]
        np.save(file := io.BytesIO(), np.array(values, order="CF"[sum(block.offset) % 2]))
        file.seek(0)
        files.append(Shards(file, None, None))
        return files[-1].entry("tensor")

    files, blocks = [], tiling(data, Block((0,) * whole.ndim, whole.shape))
    index = open_block(blocks[0]).source
    opened.clear()
    return pieces.assemble(index, "w", whole.dtype, whole.shape, blocks, open_block), opened


@given(shapes, st.data())
def test_a_slice_of_a_slice_has_the_right_values_and_opens_only_its_pieces(shape, data):
    expected = whole = np.arange(math.prod(shape), dtype=np.int16).reshape(shape)
    entry, opened = in_pieces(data, whole)
    for _ in range(2):
        key = data.draw(basic_indices(expected.shape, allow_newaxis=True))
        entry, expected = selecting.sliced(entry, key), np.asarray(expected[key])
    target = np.full(expected.shape, -1, np.int16)
    read_all([(entry, wrap_array(target)[0])], bool)
    assert target.tolist() == expected.tolist()
    for block in opened:
        values = whole[tuple(slice(o, o + n) for o, n in zip(*block, strict=True))]
        assert np.isin(values, expected).any()


@given(shapes, st.data())
def test_any_range_of_bytes_is_that_of_the_whole(shape, data):
    whole = np.arange(math.prod(shape), dtype=np.float32).reshape(shape)
    start, count = (data.draw(st.integers(0, whole.nbytes)) for _ in range(2))
    assert in_pieces(data, whole)[0].source.read(start, count) == whole.tobytes()[start:][:count]


@given(shapes, st.data())
def test_blocks_are_accepted_only_if_they_hold_each_element_once(shape, data):
    blocks = tiling(data, Block((0,) * len(shape), shape))
    assert pieces.flaw(shape, blocks) is None
    lengths = blocks[-1].shape
    room = [st.integers(0, whole - n) for whole, n in zip(shape, lengths, strict=True)]
    moved = Block(data.draw(st.tuples(*room)), lengths)
    assert (pieces.flaw(shape, [*blocks[:-1], moved]) is None) == (moved == blocks[-1])
    assert "leave a gap" in pieces.flaw(shape, blocks[:-1])
    assert "overlap" in pieces.flaw(shape, [*blocks, moved])
