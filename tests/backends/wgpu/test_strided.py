"""Copies with strides on both ends, of which gather is one."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import storage_core as sc
from tests.backends.wgpu.blocks import backend, download, kernels, noise, plugin, upload

pytestmark = pytest.mark.usefixtures("device")

ITEM_SIZES = (1, 2, 4, 8, 16)


def positions(first, strides, shape):
    return first + np.tensordot(strides, np.indices(shape), 1).ravel()


def check_copy(itemsize, shape, to, origin, *, is_one_buffer=False):
    """Copy between two pairs of a first element and strides, and compare every byte."""
    written, read = positions(*to, shape), positions(*origin, shape)
    model = noise((max(written.max(), read.max() * is_one_buffer) + 5) * itemsize)
    # This ends with its last element, so a shader has nothing to read beyond it.
    data = model if is_one_buffer else noise((read.max() + 1) * itemsize, seed=1)
    target = upload(model)
    source = target if is_one_buffer else upload(data)
    outcome = kernels().copy_strided(
        *(target, to[0] * itemsize, to[1], source, origin[0] * itemsize, origin[1]),
        *(itemsize, shape, None),
    )
    assert outcome is None
    model.reshape(-1, itemsize)[written] = data.reshape(-1, itemsize)[read]
    np.testing.assert_array_equal(download(target, model.nbytes), model)


@st.composite
def layouts(draw, shape, steps):
    """Draw the first element and the strides of a permuted, padded and stepped view."""
    strides, span = [0] * len(shape), 1
    for axis in draw(st.permutations(range(len(shape)))):
        strides[axis] = span * draw(st.sampled_from(steps))
        span = max(span, abs(strides[axis]) * shape[axis]) + draw(st.integers(0, 2))
    below = sum(min(0, (length - 1) * step) for length, step in zip(shape, strides, strict=True))
    return draw(st.integers(0, 300)) - below, tuple(strides)


@settings(max_examples=200)
@given(st.data(), st.sampled_from(ITEM_SIZES), st.booleans(), st.booleans())
def test_any_layouts_match_numpy(monkeypatch, data, itemsize, in_pieces, is_one_buffer):
    shapes = st.lists(st.integers(2, 5) | st.integers(2, 90), min_size=1, max_size=4)
    shape = tuple(data.draw(shapes.filter(lambda shape: math.prod(shape) < 2000)))
    to = data.draw(layouts(shape, [1, 1, -1, 2, -3]))
    first, strides = data.draw(layouts(shape, [1, 1, -1, 0, 2, -3]))
    if is_one_buffer:
        first += int(positions(*to, shape).max()) + 1
    with monkeypatch.context() as patch:
        if in_pieces:
            nbytes = math.prod(shape) * itemsize
            patch.setattr(plugin.ranges, "CHUNK", nbytes // 48 * 16 + 16)
            patch.setattr(kernels()._gpu, "largest_range", nbytes + 16)
        check_copy(itemsize, shape, to, (first, strides), is_one_buffer=is_one_buffer)


@pytest.mark.parametrize("length", [63, 64, 65, 79, 80, 128, 143, 200])
@pytest.mark.parametrize(("pitch", "source_pitch"), [(257, 272), (256, 273), (259, 261)])
def test_rows_of_bytes_are_copied_between_any_alignments(length, pitch, source_pitch):
    # The source's last row may or may not end with a whole vector.
    for first in (0, 7, -(32 * source_pitch + length) % 16):
        check_copy(1, (33, length), (16, (pitch, 1)), (first, (source_pitch, 1)))


@pytest.mark.parametrize("itemsize", ITEM_SIZES)
def test_the_two_ends_may_interleave_in_one_buffer(itemsize):
    check_copy(itemsize, (999,), (0, (2,)), (1997, (-2,)), is_one_buffer=True)
    check_copy(itemsize, (9, 70), (0, (141, 1)), (70, (141, 1)), is_one_buffer=True)


def test_there_can_be_many_axes():
    strides = tuple(2**axis for axis in range(16))
    check_copy(1, (2,) * 16, (1, tuple(2 * stride for stride in strides)), (0, strides[::-1]))


def test_both_ends_can_be_wider_than_one_binding():
    pitch = kernels().context.limits["max-storage-buffer-binding-size"] // 2 + 1
    if pitch > 2**28:
        pytest.skip("this adapter's bindings are too large to exceed cheaply")
    wide, data = backend().allocate(0, 2 * pitch + 5), noise(15)
    kernels().copy_strided(wide, 0, (pitch, 1), upload(data), 0, (5, 1), 1, (3, 5), None)
    assert download(wide, 5, 2 * pitch).tolist() == data[10:].tolist()
    packed = upload(noise(15, seed=1))
    kernels().copy_strided(packed, 0, (5, 1), wide, 2 * pitch, (-pitch, 1), 1, (3, 5), None)
    assert download(packed, 15).tolist() == data.reshape(3, 5)[::-1].ravel().tolist()


def test_there_can_be_more_elements_than_one_dispatch_has_invocations():
    count = 2**24
    target = upload(np.zeros(2 * count, "uint8"))
    kernels().copy_strided(target, 1, (2,), upload(np.uint8([7])), 0, (0,), 1, (count,), None)
    assert (download(target, 2 * count).view("<u2") == 0x0700).all()


def test_threads_that_write_the_bytes_of_one_word_keep_each_others_values():
    counts = np.arange(60, dtype="uint8")
    target, source = upload(np.zeros(8, "uint8")), upload(counts)
    writes = [
        lambda n: kernels().copy_strided(target, 0, (4,), source, n, (0,), 1, (2,), None),
        lambda n: kernels().convert(target, 1, "int8", source, n, "uint8", 1, None),
        lambda n: kernels().copy_strided(target, 2, (1,), source, n, (0,), 1, (2,), None),
        lambda n: target.write(5, memoryview(bytes([n])), None),
    ]

    def count_up(write, offset):
        for count in counts.tolist():
            write(count)
            assert download(target, 1, offset) == count

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(count_up, writes, [0, 1, 2, 5]))
    assert download(target, 8).tolist() == [59] * 6 + [0] * 2


def test_a_block_of_columns_is_downloaded_in_one_read(device, monkeypatch):
    array = noise(300 * 1000).reshape(300, 1000)
    matrix = sc.Tensor(sc.asstorage(array.ravel(), device=device), array.shape)
    queue = type(sc.runtime(device).queue)
    read, sizes = queue.read_buffer, []
    monkeypatch.setattr(queue, "read_buffer", lambda *call: sizes.append(call[-1]) or read(*call))
    np.testing.assert_array_equal(matrix[:, 101:202].to_numpy(), array[:, 101:202])
    assert sizes == [300 * 101]
