"""The pickler that is written in Python, on which joblib and dill build."""

import io
import pickle

import numpy as np
import pytest

import storage_core as sc
from tests.support.processes import run_python


@pytest.mark.parametrize("values", [[], [7], [7, 8]])
def test_two_equal_small_storages_come_back(device, values):
    pair = [sc.asstorage(values, "uint8", device) for _ in range(2)]
    first, second = pickle.loads(pickle._dumps(pair, 5))
    first.fill(0)
    assert (first.tolist(), second.tolist()) == ([0] * len(values), values)


def test_a_strided_tensor_comes_back():
    matrix = np.arange(12.0).reshape(3, 4)
    for view in matrix.T, matrix[::-1, ::2]:
        assert np.array_equal(pickle.loads(pickle._dumps(sc.astensor(view), 5)).numpy(), view)


@pytest.mark.parametrize("dump", [pickle._dump, pickle.dump], ids=["Python", "C"])
def test_a_failed_write_leaves_no_guard_while_its_exception_is_held(dump):
    class Full(io.BytesIO):
        def write(self, chunk):
            if memoryview(chunk).nbytes > 1000:
                raise OSError("the disk is full")

    storage = sc.zeros(2**18)
    with pytest.raises(OSError, match="full") as held:
        dump(storage, Full(), 5)
    storage.fill(1)
    assert held.value.__traceback__ is not None


def test_buffers_can_be_collected_in_a_cycle():
    result = run_python("""
        import gc, pickle, storage_core as sc

        for dumps in pickle.dumps, pickle._dumps:
            storage, buffers = sc.zeros(64), []
            dumps(storage, 5, buffer_callback=buffers.append)
            cycle = [buffers.pop()]
            cycle.append(cycle)
            del cycle
            gc.collect()
            assert storage.is_unique
    """)
    assert result.stderr == ""
