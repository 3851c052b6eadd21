"""Both kernel sets pack any strided view as NumPy does."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.backends.cpu.blocks import extent_of, fenced_target, holding, noise

pytestmark = pytest.mark.usefixtures("kernels")

ITEMSIZES = [1, 2, 4, 8, 16]

# Shapes and strides, in elements.
SMALL = {
    "transpose": ((67, 131), (1, 67)),
    "transpose_of_many_tiles": ((523, 1031), (1, 523)),
    "transpose_of_few_rows": ((3, 5003), (1, 3)),
    "transpose_of_clashing_rows": ((301, 1024), (1, 301)),
    "rotation": ((70, 90), (1, -70)),
    "reversed_transpose": ((70, 90), (-1, 70)),
    "stepped_transpose": ((70, 90), (2, 140)),
    **{f"nhwc_{c}": ((2, 1237, c), (1237 * c, 1, 1237)) for c in [2, 3, 4, 5, 16, 35]},
    "reversed_axes": ((9, 3, 41), (1, 9, 27)),
    "tiny_planes": ((5001, 2, 2), (4, 1, 2)),
    "flipped_channels": ((5001, 3), (3, -1)),
    "window": ((37, 301), (400, 1)),
    "overlapping_windows": ((100, 40), (1, 1)),
    "repeated_row": ((50, 70), (0, 1)),
    "repeated_column": ((50, 70), (1, 0)),
    **{f"step_{step}": ((40_003,), (step,)) for step in [-3, -1, 0, 1, 2, 3, 4, 7]},
    "many_axes": ((2,) * 14, tuple(2**axis for axis in range(14))),
}

# Each packs over 10 MiB of 4-byte items, from which size the target is streamed.
LARGE = {
    "aligned_transpose": ((1700, 1616), (1, 1700)),
    "ragged_transpose": ((1699, 1621), (1, 1699)),
    "nhwc": ((18, 50_177, 3), (150_531, 1, 50_177)),
    "stepped": ((2_700_001,), (2,)),
    "long_rows": ((301, 9001), (-9100, 1)),
    "short_rows": ((230_001, 12), (16, 1)),
}


@pytest.fixture
def gather(copy_strided):
    def gather(target, offset, source, source_offset, itemsize, shape, strides, stream):
        packed = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        copy_strided(
            target, offset, packed, source, source_offset, strides, itemsize, shape, stream
        )

    return gather


@pytest.fixture
def check(backend, gather):
    """Give a function that gathers from a source no larger than the view, and asks NumPy."""

    def check(itemsize, shape, strides, skew=0):
        span, first, steps = extent_of(itemsize, shape, strides)
        data = noise(span)
        expected = np.ndarray(shape, f"V{itemsize}", data, first, steps).copy()

        source = holding(backend, data, skew)
        with fenced_target(backend, math.prod(shape) * itemsize, skew) as (target, offset, result):
            gather(target, offset, source, skew + first, itemsize, shape, strides, None)
        assert np.array_equal(result, expected.ravel().view(np.uint8)), (itemsize, skew)

    return check


@pytest.mark.parametrize("layout", SMALL)
def test_common_layouts_pack_at_every_item_size(check, layout):
    for itemsize in ITEMSIZES:
        check(itemsize, *SMALL[layout], skew=1)


@pytest.mark.parametrize("layout", LARGE)
def test_layouts_large_enough_to_stream_pack(check, layout):
    for skew in [0, 5]:
        check(4, *LARGE[layout], skew=skew)


@pytest.mark.parametrize("itemsize", ITEMSIZES)
@pytest.mark.parametrize(("rows", "row_bytes"), [(1024, 10_496), (8192 + 512 + 37, 1344)])
def test_tall_transposes_pack_in_whole_and_partial_strips(check, itemsize, rows, row_bytes):
    for direction in [1, -1]:
        check(itemsize, (rows, row_bytes // itemsize), (1, direction * (rows + 3)))


@pytest.mark.parametrize("itemsize", ITEMSIZES)
@pytest.mark.parametrize(("row_bytes", "skew"), [(10_240, 3), (10_240 + 48, 0), (10_240 + 80, 63)])
def test_tall_transposes_pack_into_rows_that_begin_within_a_line(check, itemsize, row_bytes, skew):
    check(itemsize, (1061, row_bytes // itemsize), (1, 1061), skew=skew)


@given(
    itemsize=st.sampled_from(ITEMSIZES),
    axes=st.lists(
        st.tuples(st.integers(2, 40), st.integers(-2, 4) | st.integers(-300, 300)),
        min_size=1,
        max_size=4,
    ).filter(lambda axes: math.prod(length for length, _ in axes) < 100_000),
    skew=st.integers(0, 63),
)
def test_any_layout_packs(check, itemsize, axes, skew):
    check(itemsize, *zip(*axes, strict=True), skew=skew)


@pytest.mark.parametrize(
    ("source_offset", "shape", "strides"),
    [
        (0, (9,), (2,)),
        (4, (3,), (-1,)),
        (-4, (2,), (1,)),
        (0, (17,), (0,)),
        (0, (0,), (1,)),
        (0, (5,), (2**62,)),
        (0, (2**32, 2**32), (0, 0)),
    ],
)
def test_a_layout_outside_either_block_is_refused(backend, gather, source_offset, shape, strides):
    target, source = backend.allocate(0, 64), backend.allocate(0, 64)
    with pytest.raises(IndexError):
        gather(target, 0, source, source_offset, 4, shape, strides, None)


@pytest.mark.parametrize(
    ("itemsize", "shape", "strides"),
    [(3, (2,), (1,)), (4, (), ()), (4, (2, 2), (1,)), (4, (1,) * 65, (0,) * 65)],
)
def test_a_malformed_layout_is_refused(backend, gather, itemsize, shape, strides):
    target, source = backend.allocate(0, 64), backend.allocate(0, 64)
    with pytest.raises(ValueError, match=r"an item has|axes"):
        gather(target, 0, source, 0, itemsize, shape, strides, None)
