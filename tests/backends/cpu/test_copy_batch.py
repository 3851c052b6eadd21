"""A batch copies each of its pieces, and nothing else."""

import numpy as np
import pytest

from tests.backends.cpu.blocks import MIB, UNTOUCHED, as_array, fenced_target, holding, noise


def misaligned(offsets):
    return np.frombuffer(b"\0" + offsets.tobytes(), np.int64, offset=1)


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize(
    ("count", "nbytes"),
    [
        *((1001, nbytes) for nbytes in [1, 2, 3, 4, 8, 16, 1023, 1024]),
        (1, 1),
        (100_003, 4),
        (2, MIB + 1),
        (2400, 8192),
    ],
)
def test_pieces_go_to_their_offsets(backend, copy_batch, count, nbytes):
    random, pitch = np.random.default_rng(0), nbytes + 3
    slots, picks = random.permutation(count), random.integers(count, size=count)
    data = noise(count * nbytes).reshape(count, nbytes)
    source = holding(backend, data, 1)
    with fenced_target(backend, count * pitch) as (target, start, result):
        offsets, source_offsets = misaligned(start + slots * pitch), 1 + picks * nbytes
        copy_batch(target, offsets, source, source_offsets, nbytes, None)
    result = result.reshape(count, pitch)
    assert np.array_equal(result[slots, :nbytes], data[picks])
    assert (result[:, nbytes:] == UNTOUCHED).all()


def test_pieces_move_within_one_block(backend, copy_batch):
    block = holding(backend, np.frombuffer(b"ab--cd--", np.uint8))
    copy_batch(block, np.array([6, 2]), block, np.array([0, 4]), 2, None)
    assert bytes(block) == b"abcdcdab"


@pytest.mark.parametrize(
    ("offsets", "error"),
    [
        (np.array([0, 61]), IndexError),
        (np.array([0, -1]), IndexError),
        (np.array([0, 2**63 - 1]), IndexError),
        (np.array([0]), ValueError),
        (np.array([0, 4, 8, 12])[::2], ValueError),
        (np.array([0, 4], np.int32), TypeError),
        (np.array([0, 4], np.float64), TypeError),
        (np.array([0, 4], np.dtype(np.int64).newbyteorder()), TypeError),
        ([0, 4], TypeError),
    ],
)
def test_unfit_offsets_are_refused_before_any_piece_moves(backend, copy_batch, offsets, error):
    target, source = holding(backend, np.zeros(64, np.uint8)), holding(backend, noise(64))
    for ends in [(offsets, source, np.array([0, 4])), (np.array([0, 4]), source, offsets)]:
        with pytest.raises(error):
            copy_batch(target, *ends, 4, None)
    assert not as_array(target).any()
