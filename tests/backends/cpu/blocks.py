"""Blocks with known contents, for the tests of the cpu plugin."""

from contextlib import contextmanager

import numpy as np

MIB = 2**20
MARGIN = 64
UNTOUCHED = 0xA5


def as_array(block):
    return np.frombuffer(block.native, np.uint8)


def noise(nbytes):
    return np.random.PCG64(nbytes).random_raw(nbytes // 8 + 1).view(np.uint8)[:nbytes]


def holding(backend, array, offset=0):
    """Return a block with the bytes of `array` at `offset`."""
    block = backend.allocate(0, offset + array.nbytes)
    as_array(block)[offset:] = array.reshape(-1).view(np.uint8)
    return block


def extent_of(itemsize, shape, strides):
    """Return the bytes that a view spans, the offset of its first element, and its byte strides."""
    steps = [stride * itemsize for stride in strides]
    reaches = [(length - 1) * step for length, step in zip(shape, steps, strict=True)]
    return sum(map(abs, reaches)) + itemsize, -sum(reach for reach in reaches if reach < 0), steps


@contextmanager
def fenced_target(backend, nbytes, skew=0):
    """Give a block, an offset `skew` past a cache line, and the `nbytes` there.

    On leaving, assert that nothing around those bytes has changed.
    """
    start = MARGIN + skew
    block = backend.allocate(0, start + nbytes + MARGIN)
    contents = as_array(block)
    contents[:] = UNTOUCHED
    yield block, start, contents[start : start + nbytes]
    assert (contents[:start] == UNTOUCHED).all()
    assert (contents[start + nbytes :] == UNTOUCHED).all()
