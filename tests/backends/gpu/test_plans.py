"""Which kernel a piece of work gets, and that its indices fit in 32 bits at any size."""

import itertools
import struct

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.support.parts import need_module

plans = need_module("storage_core_gpu.plans")


def strided(itemsize, shape, strides, source_strides, skew=0):
    return plans.copy_strided(skew, strides, 0, source_strides, itemsize, shape, 256)


@given(st.integers(1, 2**30), st.integers(0, 2**31 - 1))
@example(2**30 - 1, 2**31 - 1)
@example(1, 2**31 - 1)
def test_division_by_multiplying_is_exact(length, index):
    _, multiplier, shift = struct.unpack("3I4x", plans._divisor(length))
    for near in (index, index - index % length, max(index - index % length - 1, 0)):
        assert ((near * multiplier >> 32) + near) % 2**32 >> shift == near // length


def test_short_conversions_of_all_pairs_share_seven_programs():
    pairs = itertools.permutations(plans.DTYPES, 2)
    assert len({plans.convert(0, a, 0, b, 65536, 256)[0].variant for a, b in pairs}) == 7


@pytest.mark.parametrize(("skew", "word"), [(0, "u128"), (8, "u64"), (4, "u32")])
def test_rows_move_in_the_widest_words_that_are_aligned(skew, word):
    (launch,) = strided(4, (8, 64), (512 * 64, 1), (64, 1), skew)
    assert launch.variant.name == "copy_strided"
    assert f"Word {word}\n" in launch.variant.macros


@pytest.mark.parametrize(("itemsize", "pack"), [(1, 4), (2, 2), (4, 1), (16, 1)])
def test_a_transposition_is_tiled_in_words_of_at_least_four_bytes(itemsize, pack):
    for ends in itertools.permutations([(8192, 1), (1, 8192)]):
        (launch,) = strided(itemsize, (8192, 8192), *ends)
        assert launch.variant.name == "transpose"
        assert launch.groups == (8192 // 32 // pack) ** 2


def test_a_batch_of_pages_is_one_launch():
    assert len(list(plans.copy_batch(16, 2048, 8192, 256))) == 1


def test_no_launch_outgrows_32_bit_indices_or_the_room_for_arguments():
    strides = tuple(2**axis for axis in range(34))
    for launches in (
        plans.fill(3, 2**34, b"ab", 256),
        plans.convert(1, "int8", 0, "float64", 2**34, 256),
        strided(1, (2**34,), (1,), (-1,)),
        strided(1, (2**17 + 1, 2**17), (2**17, 1), (1, 2**17 + 1)),
        strided(1, (2,) * 34, strides, strides[::-1]),
        list(plans.copy_batch(1, 3, 2**33, 256)),
    ):
        assert 16 <= len(launches) <= 32
        assert all(launch.groups * 256 < 2**31 for launch in launches)
        assert all(len(launch.fields) + 4 * 8 <= 1024 for launch in launches)
