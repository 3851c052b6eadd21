"""Real torch as the other side. Its CUDA build needs a GPU, so only tests/gpu.sh runs these."""

import copy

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


@pytest.mark.parametrize("lazy", [False, True])
def test_a_model_is_loaded_run_and_saved_on_a_busy_stream_of_torchs(torch, tmp_path, lazy):
    sct, nn = need_module("storage_core.torch"), torch.nn
    usual = nn.Sequential(nn.Embedding(512, 512), *[nn.Linear(512, 512) for _ in range(8)]).cuda()
    tokens, path = torch.tensor([3, 500], device="cuda"), tmp_path / "model.safetensors"
    expected, model = usual(tokens), copy.deepcopy(usual).to("meta")
    sct.save(path, usual.state_dict())
    torch.cuda.synchronize()
    try:
        if lazy:
            sc.set_limit("cuda", sc.memory_stats("cuda").allocated_bytes + 3 * 2**20, spill=True)
        sct.load_model(model, path, device="cuda", lazy=lazy)
        with torch.cuda.stream(torch.cuda.Stream()), torch.no_grad():
            torch.cuda._sleep(10**8)  # A block that was reused too soon would now show.
            results = [model(tokens) for _ in range(3)]
            model[1].weight.add_(1)
            sct.save(path, model.state_dict(), background=True).result()
        torch.cuda.synchronize()
    finally:
        sc.set_limit("cuda", None)
    torch.testing.assert_close(results, [expected] * 3)
    assert torch.equal(sct.load(path, "cuda")["1.weight"], usual[1].weight + 1)
