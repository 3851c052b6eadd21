"""A lazy parameter is an ordinary one to torch, and holds memory only while an operation runs."""

import copy
import gc
import io
import re
import weakref

import pytest

import storage_core as sc
from tests.support.parts import need_module

torch = need_module("torch")
sct = need_module("storage_core.torch")
nn = torch.nn
MIB = 2**20


def lazy_copy(model, path, **options):
    sct.save(path, model.state_dict())
    other = copy.deepcopy(model).to("meta")
    sct.load_model(other, path, lazy=True, **options)
    return other


def is_spilled(tensor):
    return sc.astensor(tensor).is_spilled


def evicted(tensor):
    sc.spill(sc.astensor(tensor))
    assert is_spilled(tensor)
    return tensor


@pytest.fixture
def pair(path, limit):
    """An ordinary weight, and a lazy one of the same values."""
    limit(8 * MIB)
    model = nn.Linear(8, 8).requires_grad_(False)
    return model.weight, lazy_copy(model, path).weight


MODELS = {
    # Its attention reads the weight of a child, and cuts one weight into three.
    "transformer": (lambda: nn.Transformer(16, 2, 1, 1, 32, batch_first=True), [(2, 3, 16)] * 2),
    "convolution": (lambda: nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)), [(2, 3, 5, 5)]),
    "recurrent": (lambda: nn.LSTM(4, 4, 2), [(3, 2, 4)]),
    "parametrized": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)), [(2, 4)]),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("name", MODELS)
def test_a_model_gives_the_same_results_and_then_holds_nothing(name, mode, path, limit):
    build, shapes = MODELS[name]
    limit(MIB)
    model, inputs = build().eval(), [torch.randn(shape) for shape in shapes]
    lazy = lazy_copy(model, path)
    with mode():
        result = lazy(*inputs)
        torch.testing.assert_close(result, model(*inputs))
    for weight in lazy.state_dict().values():
        evicted(weight)


def test_a_model_runs_within_a_limit_and_writes_nothing_to_disk(path, limit):
    model, batch = nn.Sequential(*[nn.Linear(512, 512) for _ in range(9)]), torch.randn(2, 512)
    lazy, before = lazy_copy(model, path), sc.memory_stats("cpu")
    limit(3 * MIB)
    assert all(torch.equal(lazy(batch), model(batch)) for _ in range(3))
    after = sc.memory_stats("cpu")
    assert after.peak_bytes - before.allocated_bytes <= 3 * MIB
    # What other tests left may have spilled, so see whether any of the disk's bytes go with ours.
    gc.collect()
    on_disk, weight = sc.memory_stats("cpu").disk_bytes, weakref.ref(lazy[0].weight)
    del lazy
    assert (weight(), sc.memory_stats("cpu").disk_bytes) == (None, on_disk)


VIEWS = [
    *("w.t()", "w.data", "w.detach()", "w[2:4, 1]", "w.reshape(-1)", "w.chunk(2)[1]"),
    *("w.view(torch.int32)", "w.to('cpu')", "w.contiguous()", "w[None][0]", "w.diagonal()"),
    *("torch.einsum('ij->ji', w)", "w.unsafe_split(2)[1]", "torch.dropout(w[1], 0.5, False)"),
    "torch.view_as_complex(w.view(-1, 2)).conj()",
]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("expression", VIEWS)
def test_a_view_holds_no_memory_and_a_write_through_it_is_kept(pair, expression, mode):
    with mode():
        expected, view = (eval(expression, {"w": w, "torch": torch}) for w in pair)
        evicted(pair[1])
        assert torch.equal(view, expected)
        expected.mul_(2)
        view.mul_(2)
    assert torch.equal(evicted(pair[1]), pair[0])


WRITES = [
    *("w.add_(1)", "w[1] = 5", "w.data.normal_()", "torch.add(w, w, out=w)", "w.data = w * 2"),
    *("torch._foreach_mul_([w], 3)", "w.numpy()[0] = 1", "torch.from_dlpack(w).zero_()"),
    *("w.data = torch.ones(3, 2).double().T", "w.data = w.data[2:]"),
    "torch.nn.functional.batch_norm(torch.rand(4, 8), w[0], w[1], training=True)",
    "torch.nn.functional.embedding(torch.tensor([1]), w, max_norm=0.1)",
]


@pytest.mark.parametrize("statement", WRITES)
def test_a_write_outlives_a_spill(pair, statement):
    before = pair[0].clone()
    for weight in pair:
        torch.manual_seed(0)
        exec(statement, {"w": weight, "torch": torch})
    assert not torch.equal(pair[0], before)
    if "data =" not in statement:
        evicted(pair[1])
    assert torch.equal(pair[1], pair[0])


@pytest.mark.parametrize(
    "statement", ["w.t_()", "w.resize_(2)", "w.set_()", "w.data_ptr()", "w.share_memory_()"]
)
def test_what_cannot_be_kept_raises(pair, statement):
    with pytest.raises(sc.InvalidArgumentError, match="clone"):
        exec(statement, {"w": pair[1]})
    assert torch.equal(*pair)


def test_an_ordinary_tensor_cannot_be_given_lazy_data(pair):
    ordinary = torch.zeros(8, 8)
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        ordinary.data = pair[1].data
    assert not ordinary.any()


def test_one_element_is_formatted_as_a_number(pair):
    assert f"{pair[1][0, 0]:.3f}" == f"{pair[0][0, 0]:.3f}"


def test_training_and_conversion_work_as_on_any_model(path, limit):
    limit(MIB)
    model, batch = nn.Linear(4, 4), torch.randn(2, 4)
    lazy = lazy_copy(model, path)
    for each in (model, lazy):
        each(batch).square().sum().backward()
        torch.optim.AdamW(each.parameters()).step()
    assert torch.equal(evicted(lazy.weight), model.weight)
    assert torch.equal(lazy.double()(batch.double()), model.double()(batch.double()))


def test_copies_and_pickles_are_ordinary_tensors(pair):
    torch.save(pair[1], file := io.BytesIO())
    for duplicate in (copy.deepcopy(pair[1]), torch.load(io.BytesIO(file.getvalue()))):
        assert type(duplicate) is nn.Parameter
        assert torch.equal(duplicate, pair[0])


@pytest.mark.parametrize("save", [sc.save, sct.save])
def test_saving_streams_the_weights(path, tmp_path, limit, save):
    lazy = lazy_copy(nn.Linear(1024, 1024), path)
    limit(MIB)
    save(tmp_path / "copy.safetensors", lazy.state_dict())
    assert (tmp_path / "copy.safetensors").read_bytes() == path.read_bytes()
    assert is_spilled(lazy.weight)


def test_parts_of_a_tensor_larger_than_the_limit_are_served(path, limit):
    lazy = lazy_copy(model := nn.Embedding(4096, 256), path)
    limit(MIB)
    tokens = torch.tensor([[7, 4095], [7, 0]])
    assert torch.equal(lazy(tokens), model(tokens))
    assert torch.equal(lazy.weight[100:200].T * 2, model.weight[100:200].T * 2)
    limit(8 * MIB)
    with pytest.raises(IndexError):
        lazy(torch.tensor([-1]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_limit_that_is_too_small_is_refused_with_one_that_would_do(path, limit, dtype):
    model = nn.Sequential(nn.Linear(1024, 1024), nn.Linear(1024, 1024))
    first, second = (layer.weight for layer in lazy_copy(model, path, dtype=dtype))
    limit(first.nbytes + MIB)
    with pytest.raises(sc.OutOfMemoryError, match=r"aten\.add") as caught:
        first + second
    sc.set_limit("cpu", re.search(r"limit of (\d+ MiB) would do", str(caught.value))[1], spill=True)
    assert torch.equal(first + second, model[0].weight.to(dtype) + model[1].weight.to(dtype))
