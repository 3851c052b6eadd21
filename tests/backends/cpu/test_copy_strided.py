"""Every kernel set copies between strided views as NumPy does, and writes nothing else."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.backends.cpu.blocks import as_array, extent_of, fenced_target, holding, noise

pytestmark = pytest.mark.usefixtures("kernels")

ITEMSIZES = [1, 2, 4, 8, 16]

# A shape, the target's strides and the source's, in elements.
SMALL = {
    "window": ((37, 301), (400, 1), (301, 1)),
    "transposed_target": ((67, 131), (1, 67), (131, 1)),
    "transpose_into_window": ((523, 131), (1024, 1), (1, 523)),
    "transpose_into_steps": ((523, 331), (1000, 3), (1, 523)),
    "both_transposed": ((67, 131), (1, 67), (1, 67)),
    "reversed_target": ((70, 90), (-90, -1), (90, 1)),
    "both_reversed": ((40_003,), (-1,), (-1,)),
    "nchw_to_padded_nhwc": ((2, 3, 1237), (1237 * 4, 1, 4), (1237 * 3, 1237, 1)),
    "woven_axes": ((3, 2), (2, 3), (2, 1)),
    "filled_window": ((50, 70), (100, 1), (0, 0)),
    "filled_steps": ((40_003,), (3,), (0,)),
    "repeated_row": ((50, 70), (1, 64), (0, 1)),
    **{f"step_{step}": ((40_003,), (step,), (1,)) for step in [-3, -1, 2, 7]},
    **{f"rows_of_{n}": ((301, n), (n + 1, 1), (n, 1)) for n in [2, 3, 4, 5, 9, 17, 33, 64, 65]},
}

# Each copies over 10 MiB of 4-byte items, from which size a target's long rows are streamed.
LARGE = {
    "window": ((301, 9001), (9100, 1), (9001, 1)),
    "filled_window": ((301, 9001), (9100, 1), (0, 0)),
    "transpose_into_window": ((1700, 1616), (1632, 1), (1, 1700)),
    "planes_off_the_lines": ((2, 1100, 1216), (1100 * 1216 + 1, 1216, 1), (1100 * 1216, 1, 1100)),
    "stepped": ((2_700_001,), (2,), (1,)),
}


@pytest.fixture
def check(backend, copy_strided):
    """Give a function that copies between blocks no larger than their views, and asks NumPy."""

    def check(itemsize, shape, strides, source_strides, skew=0):
        span, first, steps = extent_of(itemsize, shape, strides)
        source_span, source_first, source_steps = extent_of(itemsize, shape, source_strides)
        data, item = noise(source_span), f"V{itemsize}"
        source = holding(backend, data, skew), skew + source_first, source_strides
        with fenced_target(backend, span, skew) as (target, offset, result):
            expected = result.copy()
            copy_strided(target, offset + first, strides, *source, itemsize, shape, None)
        values = np.ndarray(shape, item, data, source_first, source_steps)
        np.ndarray(shape, item, expected, first, steps)[...] = values
        assert np.array_equal(result, expected), (itemsize, skew)

    return check


@pytest.mark.parametrize("layout", SMALL)
def test_common_layouts_are_copied_at_every_item_size(check, layout):
    for itemsize in ITEMSIZES:
        check(itemsize, *SMALL[layout], skew=1)


@pytest.mark.parametrize("layout", LARGE)
def test_layouts_large_enough_to_stream_are_copied(check, layout):
    for skew in [0, 4]:
        check(4, *LARGE[layout], skew=skew)


@st.composite
def layouts(draw):
    """Draw a target as slicing and permuting make it, and any source."""
    shapes = st.lists(st.integers(2, 40), min_size=1, max_size=4)
    shape = draw(shapes.filter(lambda shape: math.prod(shape) < 20_000))
    strides, span = [0] * len(shape), 1
    for axis in draw(st.permutations(range(len(shape)))):
        strides[axis] = span * draw(st.sampled_from([1, 1, -1, 2, -3]))
        span = abs(strides[axis]) * shape[axis] + draw(st.sampled_from([0, 0, 5]))
    source_strides = [draw(st.integers(-2, 4) | st.integers(-300, 300)) for _ in shape]
    return tuple(shape), tuple(strides), tuple(source_strides)


@given(itemsize=st.sampled_from(ITEMSIZES), layout=layouts(), skew=st.integers(0, 63))
def test_any_layout_is_copied(check, itemsize, layout, skew):
    check(itemsize, *layout, skew=skew)


@pytest.mark.parametrize("width", [1, 3, 100])
def test_views_that_interleave_in_one_block_are_copied(backend, copy_strided, width):
    rows = 300_000 // width
    expected = noise(rows * 2 * width * 4).view("u4").reshape(rows, 2, width)
    block, strides = holding(backend, expected), (2 * width, 1)
    copy_strided(block, 0, strides, block, width * 4, strides, 4, (rows, width), None)
    expected[:, 0] = expected[:, 1]
    assert as_array(block).tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    ("offset", "strides", "error"),
    [
        (0, (8,), IndexError),
        (4, (-1,), IndexError),
        (56, (1,), IndexError),
        (0, (2**62,), IndexError),
        (0, (-(2**63),), IndexError),
        (0, (0,), ValueError),
        (0, (1, 1), ValueError),
    ],
)
def test_an_unfit_target_is_refused(backend, copy_strided, offset, strides, error):
    target, source = backend.allocate(0, 64), backend.allocate(0, 64)
    with pytest.raises(error):
        copy_strided(target, offset, strides, source, 0, (1,), 4, (3,), None)
