"""Copy and fill at the sizes where they change method: vectors, threads and streaming stores."""

import numpy as np
import pytest

from tests.backends.cpu.blocks import MIB, fenced_target, holding, noise

pytestmark = pytest.mark.usefixtures("kernels")

SIZES = [1, 63, 64, 65, 4097, MIB // 4 - 1, MIB // 4 + 1, MIB + 77, 21 * MIB + 13]


@pytest.mark.parametrize(("skew", "source_skew"), [(0, 0), (1, 0), (37, 6)])
def test_copy_moves_exactly_its_range(backend, skew, source_skew):
    for nbytes in SIZES:
        data = noise(nbytes)
        source = holding(backend, data, source_skew)
        with fenced_target(backend, nbytes, skew) as (target, offset, result):
            target.copy_from(offset, source, source_skew, nbytes, None)
        assert np.array_equal(result, data), nbytes


def test_write_then_read_returns_the_bytes(backend):
    data = noise(11 * MIB + 5)
    with fenced_target(backend, data.size, 3) as (block, offset, _):
        block.write(offset, memoryview(data).toreadonly(), None)
    with fenced_target(backend, data.size, 9) as (_, _, result):
        block.read(offset, memoryview(result), None)
    assert np.array_equal(result, data)


@pytest.mark.parametrize("period", [1, 2, 4, 8, 16])
@pytest.mark.parametrize("skew", [0, 21])
def test_fill_keeps_its_phase_at_any_address(backend, fill, period, skew):
    pattern = bytes(range(1, period + 1))
    for size in SIZES:
        repeats = size // period + 1
        with fenced_target(backend, repeats * period, skew) as (target, offset, result):
            fill(target, offset, result.size, pattern, None)
        assert np.array_equal(result, np.frombuffer(pattern * repeats, np.uint8)), size


def test_fill_sees_a_pattern_that_differs_only_in_its_last_byte(backend, fill):
    pattern = bytes(15) + b"\x80"
    with fenced_target(backend, 160) as (target, offset, result):
        fill(target, offset, 160, pattern, None)
    assert result.tobytes() == pattern * 10
