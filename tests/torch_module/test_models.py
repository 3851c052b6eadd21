"""`load_model`, into memory that the model has, onto meta, and lazily."""

import pytest

import storage_core as sc
from tests.support.parts import need_module

torch = need_module("torch")
sct = need_module("storage_core.torch")
nn, same = torch.nn, torch.testing.assert_close


class Tied(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.embed, self.norm = nn.Embedding(5, width), nn.BatchNorm1d(width)
        self.head = nn.Linear(width, 5)
        self.head.weight = self.embed.weight
        self.norm.bias.requires_grad_(False)


@pytest.fixture(params=["in place", "meta", "lazy"])
def way(request):
    return request.param


def filled(way, path, build=Tied, **options):
    with torch.device("cpu" if way == "in place" else "meta"):
        model = build()
    return model, sct.load_model(model, path, lazy=way == "lazy", **options)


def values(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize("left_out", [None, "head.weight", "embed.weight"])
def test_tied_weights_stay_tied_whichever_name_was_saved(way, path, left_out):
    state = Tied().state_dict()
    sct.save(path, {name: tensor for name, tensor in state.items() if name != left_out})
    model, unmatched = filled(way, path)
    assert unmatched == ([], [])
    assert model.head.weight is model.embed.weight
    same(values(model), dict(state))
    assert [p.requires_grad for p in model.parameters()] == [True, True, False, True]


def test_dtype_is_for_what_gets_new_memory(way, path):
    sct.save(path, state := Tied().half().state_dict())
    same(filled(way, path)[0].head.bias.clone(), state["head.bias"].float())
    model, _ = filled(way, path, dtype=torch.float64)
    assert model.head.bias.dtype == (torch.float32 if way == "in place" else torch.float64)
    assert model.norm.num_batches_tracked.dtype == torch.int64


def test_memory_that_the_model_has_is_kept(path):
    sct.save(path, Tied().state_dict())
    model = Tied()
    weight, address = model.head.weight, model.head.weight.data_ptr()
    sct.load_model(model, path)
    assert (model.head.weight is weight, weight.data_ptr()) == (True, address)


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(
    ("edit", "error", "text"),
    [
        ({"head.bias": None}, sc.InvalidArgumentError, "checkpoint lacks 'head.bias'"),
        ({"value.bias": torch.ones(1)}, sc.InvalidArgumentError, "model lacks 'value.bias'"),
        ({"head.bias": torch.ones(6)}, sc.ShapeMismatchError, "head.bias"),
        ({"norm.bias": torch.ones(6)}, sc.ShapeMismatchError, "norm.bias"),
        ({"head.bias": torch.ones(5).int()}, sc.DTypeMismatchError, "head.bias"),
    ],
)
def test_a_refused_load_changes_nothing(path, lazy, edit, error, text):
    sct.save(path, {n: t for n, t in (Tied().state_dict() | edit).items() if t is not None})
    model = Tied()
    model.head.bias = nn.Parameter(torch.empty(5, device="meta"))
    before = model.embed.weight.clone()
    with pytest.raises(error, match=text):
        sct.load_model(model, path, lazy=lazy)
    assert model.head.bias.is_meta
    assert torch.equal(model.embed.weight, before)


def test_without_strict_the_unmatched_names_are_returned(way, path):
    sct.save(path, {"weight": torch.ones(1, 1), "other": torch.ones(1)})
    model, unmatched = filled(way, path, lambda: nn.Linear(1, 1), strict=False)
    assert (unmatched, model.weight.item()) == ((["bias"], ["other"]), 1)


def test_rename_picks_the_model_out_of_a_run(way, tmp_path):
    state, path = Tied().state_dict(), tmp_path / "run.pt"
    torch.save({"model": state, "moments": [torch.ones(1)]}, path)
    model, _ = filled(way, path, rename=lambda n: n[6:] if n.startswith("model.") else None)
    same(values(model), dict(state))
    with pytest.raises(sc.InvalidArgumentError, match="for both"):
        filled(way, path, rename={"model.head.bias": "head.bias", "moments.0": "head.bias"})


def test_a_computed_buffer_is_not_left_on_meta_in_silence(path):
    def build():
        model = nn.Linear(1, 1)
        model.register_buffer("angles", torch.ones(2), persistent=False)
        return model

    sct.save(path, build().state_dict())
    assert filled("in place", path, build)[1] == ([], [])
    with pytest.raises(sc.InvalidArgumentError, match=r"'angles'.*init_empty_weights"):
        filled("meta", path, build)


def test_a_scale_that_decodes_a_weight_is_not_unexpected(way, path):
    weight = torch.tensor([[1.0, 2.0]]).to(torch.float8_e4m3fn)
    sct.save(path, {"0.weight": weight, "0.weight_scale": torch.tensor(3.0)})
    model, _ = filled(way, path, lambda: nn.Sequential(nn.Linear(2, 1, bias=False)))
    assert model[0].weight.tolist() == [[3, 6]]


def test_an_fp4_weight_is_found_under_its_plain_name(way, path):
    codes, scales = torch.full((1, 1, 16), 0x42).byte(), torch.full((1, 1), 128).byte()
    sct.save(path, {"weight_blocks": codes, "weight_scales": scales})
    model, _ = filled(way, path, lambda: nn.Linear(32, 1, bias=False))
    assert model.weight.tolist() == [[2, 4] * 16]


@pytest.mark.parametrize("extra", [{"calls": 3, "seen": torch.ones(2)}, torch.ones(2), 3])
def test_extra_state_reaches_its_module(way, path, extra):
    class Counting(nn.Linear):
        extra = None

        def get_extra_state(self):
            return self.extra

        def set_extra_state(self, state):
            self.extra = state

    model = Counting(1, 1)
    model.extra = extra
    sct.save(path, model.state_dict())
    same(filled(way, path, lambda: Counting(1, 1))[0].extra, extra)
