"""The benchmarks of small calls and of allocations measure what they say."""

import numpy as np

from tests.support.parts import need_module

need_module("torch")
need_module("pyopencl")

from benchmarks import allocations, calls  # noqa: E402


def test_each_call_gives_the_same_result_as_its_peer():
    pairs = calls.pairs()
    assert len(pairs) == 15
    for name, (ours, theirs) in pairs.items():
        mine, peers = ours(), np.from_dlpack(theirs())
        if name in ("copy_from", "fill"):
            assert mine is None
            continue
        mine = np.from_dlpack(mine)
        assert (mine.dtype, mine.shape, mine.strides) == (peers.dtype, peers.shape, peers.strides)
        assert name == "empty" or np.array_equal(mine, peers), name


def test_one_repeated_size_misses_twice_and_reserves_its_peak():
    # The new block is taken while the one that it replaces is still alive.
    assert allocations.pool_figures([(4096, 0)] * 100) == (0.02, 1)


def test_the_trace_is_the_same_each_time_and_spans_its_range():
    sizes = sorted(nbytes for nbytes, _ in allocations.make_trace(2000))
    assert 512 <= sizes[0] < 600
    assert 2**15 < sizes[1000] < 2**17
    assert 7 * 2**20 < sizes[-1] <= 8 * 2**20
    assert allocations.make_trace(10) == allocations.make_trace(10)
