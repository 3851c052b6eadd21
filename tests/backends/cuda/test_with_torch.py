"""Real torch as the other side. Its CUDA build needs a GPU, so only tests/gpu.sh runs these."""

import numpy as np
import pytest

import storage_core as sc
from tests.backends.cuda import foreign
from tests.support.cuda_simulator import ON_GPU
from tests.support.parts import need_module

pytestmark = [pytest.mark.skipif(not ON_GPU, reason="needs a GPU"), pytest.mark.usefixtures("cuda")]


@pytest.fixture
def torch():
    return need_module("torch")


def test_torch_shares_memory_and_streams_with_us(torch):
    theirs = torch.cuda.Stream()
    with torch.cuda.stream(theirs), sc.stream("cuda", native=theirs) as ours:
        foreign.delay(ours.native)
        doubled = torch.from_dlpack(sc.full(4, 1.5, "bfloat16", "cuda")) * 2
        tensor = sc.from_dlpack(doubled)
    assert tensor.to_numpy().tolist() == [3, 3, 3, 3]


@pytest.mark.parametrize("dtype", ["int8", "float32", "bfloat16", "float8_e4m3fn", "complex64"])
def test_a_strided_tensor_crosses_both_ways_in_place(torch, dtype):
    values = np.arange(12).reshape(3, 4)
    theirs = torch.from_numpy(values).to(getattr(torch, dtype)).cuda().T
    ours = sc.from_dlpack(theirs, copy=False)
    back = torch.from_dlpack(ours)
    assert (back.data_ptr(), back.stride(), back.dtype) == (theirs.data_ptr(), (1, 4), theirs.dtype)
    assert ours.tobytes() == values.T.astype(dtype).tobytes()


def test_batches_that_torch_uploads_from_our_pinned_memory_arrive_in_order(torch):
    foreign.delay()
    batches = [
        torch.from_dlpack(sc.full(2**16, number, "int32", pinned_for="cuda")).cuda(
            non_blocking=True
        )
        for number in range(30)
    ]
    assert [batch.unique().tolist() for batch in batches] == [[number] for number in range(30)]


@pytest.mark.usefixtures("two_devices")
def test_a_tensor_is_imported_from_a_gpu_that_is_not_current(torch):
    ours = sc.from_dlpack(torch.full((4,), 7, device="cuda:1"))
    assert (ours.to_numpy().tolist(), torch.cuda.current_device()) == ([7] * 4, 0)
