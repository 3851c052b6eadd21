import gc

import pytest

import storage_core as sc


@pytest.fixture
def allocated():
    """Give a function that returns the bytes allocated on cpu since the test began.

    The collector is off meanwhile, so memory that only a cycle's end would free counts as held.
    """
    gc.collect(0)  # JAX puts off its releases until a collection.
    gc.disable()
    sc.synchronize()
    before = sc.memory_stats("cpu").allocated_bytes
    yield lambda: sc.memory_stats("cpu").allocated_bytes - before
    gc.enable()
