"""The shared kernels give NumPy's bits and touch no other byte, at any alignment and any size."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.backends.gpu.rig import hard_values, noise
from tests.support.parts import need_module

DTYPES = list(need_module("storage_core_gpu.plans").DTYPES)
SIZES = [1, 2, 4, 8, 16]
# Between them, these have every shape of vector.
PAIRS = [
    ("float32", "bfloat16"),
    ("float16", "float32"),
    ("bfloat16", "float16"),
    ("float32", "float8_e4m3fn"),
    ("float8_e5m2", "float64"),
    ("int64", "bool"),
]


@pytest.mark.parametrize("source", DTYPES)
def test_every_pair_converts_like_astype(rig, source):
    for target in set(DTYPES) - {source}:
        rig.check_convert(hard_values(source), target)


@pytest.mark.soak
@pytest.mark.parametrize("source", DTYPES)
def test_every_pair_converts_like_astype_with_its_own_kernel(rig, set_plans, source):
    set_plans("OWN_KERNEL_FROM", 1)
    for target in set(DTYPES) - {source}:
        rig.check_convert(np.tile(hard_values(source), 9 if source == "bool" else 1), target)


@pytest.mark.parametrize(("source", "target"), PAIRS)
def test_vectors_and_their_edges_convert_at_every_alignment(rig, set_plans, source, target):
    set_plans("OWN_KERNEL_FROM", 1)
    values = hard_values(source)
    rig.check_convert(values, target)
    for skips, count in itertools.product([(0, 0), (1, 1), (3, 7), (0, 1), (5, 0)], [1, 9, 67]):
        rig.check_convert(values[100 : 100 + count], target, skips, after=32)


def test_any_byte_of_a_bool_but_zero_is_true(rig):
    rig.check_convert(np.arange(256, dtype="uint8").view(bool), "int16")


@pytest.mark.parametrize("size", SIZES)
def test_fill_writes_its_range_at_every_alignment(rig, size):
    for offset, count in itertools.product(range(0, 17, size), [1, 2, 17, 5000]):
        rig.check_fill(offset, count, noise(size, seed=3).tobytes(), after=32)


@st.composite
def views(draw, shape, may_repeat):
    """Draw strides: the axes in any order, stepped, padded, reversed or repeated."""
    strides, reach = [0] * len(shape), 1
    for axis in draw(st.permutations(range(len(shape)))):
        step = draw(st.sampled_from([1, 1, 1, 2, -1, *[0] * may_repeat]))
        strides[axis] = step * reach
        reach = reach * max(abs(step), 1) * shape[axis] + draw(st.sampled_from([0, 0, 1, 4]))
    return tuple(strides)


@st.composite
def copies(draw):
    lengths = st.lists(st.sampled_from([2, 3, 4, 16, 33]), min_size=1, max_size=4)
    shape = tuple(draw(lengths.filter(lambda shape: np.prod(shape) < 10_000)))
    skips = draw(st.tuples(*[st.sampled_from([0, 0, 1, 4])] * 2))
    ends = draw(views(shape, may_repeat=False)), draw(views(shape, may_repeat=True))
    return draw(st.sampled_from(SIZES)), shape, *ends, skips


@given(copies())
def test_strided_copy_matches_numpy(rig, copy):
    rig.check_strided(*copy)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(("rows", "columns"), [(16, 16), (67, 83), (132, 260)])
def test_transposition_handles_whole_and_partial_tiles(rig, size, rows, columns):
    rig.check_strided(size, (rows, columns), (columns, 1), (1, rows))
    rig.check_strided(size, (rows, columns), (columns + 4, 1), (1, -rows), skips=(4, 4))
    batch = rows * columns
    rig.check_strided(size, (3, rows, columns), (batch, 1, rows), (batch, columns, 1))


def test_a_view_of_many_axes_is_copied(rig):
    strides = tuple(2**axis for axis in range(12))
    rig.check_strided(4, (2,) * 12, strides, strides[::-1])


def test_interleaved_views_of_one_block_are_copied(rig):
    expected = noise(6400).view("uint32").reshape(100, 2, 8)
    block = rig.upload(expected)
    outcome = rig.kernels.copy_strided(
        block, 0, (16, 1), block, 32, (16, 1), 4, (100, 8), rig.stream
    )
    assert outcome is None
    expected[:, 0] = expected[:, 1]
    assert rig.download(block).tobytes() == expected.tobytes()


@pytest.mark.parametrize("width", SIZES)
@pytest.mark.parametrize("words", [1, 3, 1025])
def test_batch_copies_each_piece(rig, width, words):
    random, nbytes = np.random.default_rng(0), width * words
    offsets = random.permutation(40)[:23] * (nbytes + width)
    rig.check_batch(offsets, random.integers(0, 50, 23) * width, nbytes)


def test_one_odd_offset_narrows_the_words_of_a_batch(rig):
    rig.check_batch([0, 64, 128], [32, 7, 0], 32)
    rig.check_batch([0, 66, 128], [32, 16, 0], 32)


def test_work_beyond_the_longest_launch_is_split(rig, set_plans):
    set_plans("MOST", 1024)
    rig.check_fill(4, 1000, b"abcd", after=32)
    rig.check_convert(hard_values("float16")[:5000], "float32", skips=(1, 1), after=32)
    rig.check_convert(hard_values("float16")[:5000], "float64", after=32)
    rig.check_strided(4, (5001,), (2,), (-1,))
    rig.check_strided(4, (67, 83), (83, 1), (1, 67))
    rig.check_batch(np.arange(50)[::-1] * 1600, np.arange(50) * 16, 1600)
    rig.check_batch([40_000, 0], [0, 16], 40_000)


@pytest.mark.soak
def test_kernels_count_beyond_32_bits(rig):
    count, kernels, stream = 2**32 + 2**20 + 6, rig.kernels, rig.stream
    device = rig.backend.devices()[0]
    if device.max_allocation < count or "simulator" in device.name:
        pytest.skip("needs a real device with blocks of more than 4 GiB")
    source, target = rig.empty(count), rig.empty(count)
    places = [0, 2**30 - 2, 2**31 - 2, 2**32 - 2, count - 4]

    def samples():
        return [rig.download(target, place, place + 4).tolist() for place in places]

    kernels.fill(source, 0, count, bytes([2, 0]), stream)
    source.write(count - 1, memoryview(b"\7"), stream)
    kernels.convert(target, 0, "bool", source, 0, "uint8", count, stream)
    assert samples() == [[1, 0, 1, 0]] * 4 + [[1, 0, 1, 1]]
    kernels.copy_strided(target, 0, (1,), source, count - 1, (-1,), 1, (count,), stream)
    assert samples() == [[7, 2, 0, 2]] + [[0, 2, 0, 2]] * 4
    offsets = np.array([0, 1])
    kernels.copy_batch(target, offsets[:1], source, offsets[1:], count - 1, stream)
    assert samples() == [[0, 2, 0, 2]] * 4 + [[0, 2, 7, 2]]
