"""MXFP4 and NVFP4 weights decode to the bits that their libraries' arithmetic gives in torch."""

import io
import json
import random

import numpy as np
import pytest

import storage_core as sc
from storage_core._base import dtypes
from storage_core._checkpoint import chunks, decoding, scale_pages, selecting
from storage_core._checkpoint.quantized import Quantized
from storage_core._checkpoint.reading import read_all
from storage_core._checkpoint.shards import Shards
from storage_core._checkpoint.verification import differences
from storage_core._cli import main
from storage_core._interop.external import wrap_array
from tests.checkpoint.servers import serving
from tests.checkpoint.test_damage import damaged
from tests.checkpoint.test_scales import assert_bits, quantized, save_file, torch

W, S, PACKED = "x.weight", "x.weight_scale", "x.weight_packed"
SIZES = [0, 0.5, 1, 1.5, 2, 3, 4, 6.0]
E2M1 = torch.cat([torch.tensor(SIZES), -torch.tensor(SIZES)])
SCHEMES = ["gpt-oss", "gpt-oss original", "packed MX", "F4", "ModelOpt", "experts", "packed NV"]


def fp4(scheme, shape=(3, 10, 96), name=W):
    """Return the tensors that stand for a weight, and its values in float32."""
    chance, (*outer, length) = np.random.default_rng(0), shape

    def random_bytes(count, top):
        return torch.from_numpy(chance.integers(0, top, (*outer, count), np.uint8))

    codes = random_bytes(length // 2, 256)
    values = E2M1[torch.stack([codes & 15, codes >> 4], -1).long()].flatten(-2)
    if scheme in SCHEMES[:4]:
        grid, blocks = random_bytes(length // 32, 255), codes.view(*outer, length // 32, 16)
        tensors = {
            "gpt-oss": {"_blocks": blocks, "_scales": grid},
            "gpt-oss original": {".blocks": blocks, ".scales": grid},
            "packed MX": {"_packed": codes, "_scale": grid},
            "F4": {
                "": codes.view(torch.float4_e2m1fn_x2),
                "_scale": grid.view(torch.float8_e8m0fnu),
            },
        }[scheme]
        factors = (2.0 ** (grid.double() - 127)).float().repeat_interleave(32, -1)
    else:
        grid = random_bytes(length // 16, 127).view(torch.float8_e4m3fn)
        second = torch.tensor(
            chance.lognormal(0, 3, shape[:1] if scheme == "experts" else ())
        ).float()
        if scheme == "packed NV":
            tensors = {"_packed": codes, "_scale": grid, "_global_scale": second.reshape(1)}
            factors = grid.float() / second
        else:
            tensors = {"": codes, "_scale": grid, "_scale_2": second}
            factors = grid.float() * second.reshape(-1, *[1] * len(outer))
        factors = factors.repeat_interleave(16, -1)
    return {name + ending: tensor for ending, tensor in tensors.items()}, values * factors


def saved(path, scheme, *shape):
    tensors, product = fp4(scheme, *shape)
    save_file(tensors, path)
    return product


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_weight_decodes_under_its_plain_name_and_verifies(path, scheme):
    tensors, product = fp4(scheme)
    save_file({**tensors, "x.input_scale": torch.tensor(2e-8)}, path)
    with sc.Checkpoint(path) as file:
        assert file.load().keys() == {*tensors, "x.input_scale"}
        for dtype in ("float16", "bfloat16", "float32", "float64"):
            loaded = file.load(dtype=dtype)
            assert {n: t.dtype.name for n, t in loaded.items()} == {
                W: dtype,
                "x.input_scale": "float32",
            }
            assert_bits(loaded[W], product)
            assert not list(differences(file, loaded))
        assert file.load("meta", "float16")[W].shape == product.shape
        loaded[W][2, 9, 95] = 7
        assert list(differences(file, loaded)) == [W]


@pytest.mark.parametrize("shape", [(64,), (0, 32), (2, 0), (1, 1, 32), (600, 4096)], ids=str)
def test_any_shape_decodes_on_every_device(path, device, shape):
    product = saved(path, "gpt-oss", shape)
    assert_bits(sc.load(path, device, "bfloat16")[W], product)


def random_key(chance, shape):
    def along(length):
        ends = sorted(chance.randrange(length + 1) for _ in range(2))
        step = chance.choice([1, 1, 1, 2, 3, 33, -1, -2, -7])
        whole, part = slice(None, None, step), slice(*ends[:: 1 if step > 0 else -1], step)
        return chance.choice([whole, part, part, chance.randrange(length)]) if length else whole

    return tuple(map(along, shape))


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("scheme", ["gpt-oss", "experts"])
@pytest.mark.parametrize("is_cut_small", [False, True])
def test_any_slice_of_any_slice_decodes(path, scheme, is_cut_small, monkeypatch):
    product, chance = saved(path, scheme).numpy(), random.Random(0)
    if is_cut_small:
        monkeypatch.setattr(decoding, "_TILE_ELEMENTS", 21)
        monkeypatch.setattr(decoding, "_MOST_SCALES", 5)
        monkeypatch.setattr(scale_pages, "_PAGE_BYTES", 7)
        monkeypatch.setattr(scale_pages, "_MOST_BYTES", 20)
    shards = Shards(path, None, None)
    whole = Quantized(shards, dtypes.resolve("float32"), {}).entries([W])[W]
    whole.source.is_remote, whole.source.request_bytes = is_cut_small, 8 if is_cut_small else 4096
    for turn in range(80):
        entry, expected = whole, product
        for _ in range(1 + turn % 2):
            key = random_key(chance, entry.shape)
            entry, expected = selecting.sliced(entry, key), expected[key]
        mine, done = np.empty(entry.shape, np.float32), []
        read_all([(entry, wrap_array(mine)[0])], done.append)
        assert mine.tobytes() == expected.tobytes()
        assert sum(done) <= entry.nbytes
    shards.close()


def test_slices_and_strided_targets_work_on_every_device(path, device):
    product, key = saved(path, "packed NV"), np.s_[1:, ::-3, 5:70]
    assert_bits(sc.load(path, device, "float16", slices={W: key})[W], product, key)
    target = sc.astensor(np.zeros((65, 4, 2), np.float32)).to(device).T
    assert list(sc.load(path, into={W: target}, slices={W: key})) == [W]
    assert_bits(target, product, key)


@pytest.mark.parametrize("key", [(), np.s_[:, 2:-2], np.s_[:, 1:-1], np.s_[::-1, ::-1]], ids=str)
@pytest.mark.parametrize("shape", [(3, 10_000 * 32), (9000, 64)], ids=str)
def test_rows_and_columns_are_cut_to_fit_small_buffers(path, shape, key, monkeypatch):
    monkeypatch.setattr(chunks, "_DECODING_ROOM", 2**16)
    product = saved(path, "packed MX", shape).numpy()
    assert sc.load(path, dtype="float32", slices={W: key})[W].tobytes() == product[key].tobytes()


def test_names_may_be_plain_or_stored_and_may_ask_for_a_scale(path):
    product = saved(path, "packed NV")
    for name in (W, PACKED):
        loaded = sc.load(path, dtype="float32", names=[S, name], slices={name: 1})
        assert (list(loaded), loaded[S].dtype) == ([S, W], "float8_e4m3fn")
        assert_bits(loaded[W], product, 1)
    assert list(sc.load(path, dtype="float32", names=S, slices={W: 1})) == [S]
    codes = np.zeros((3, 10, 48), np.uint8)
    sc.load(path, dtype="float32", into={PACKED: codes})
    assert np.array_equal(codes, fp4("packed NV")[0][PACKED])
    with pytest.raises(sc.InvalidArgumentError, match=f"Did you mean '{W}_"):
        sc.load(path, names=W)


def test_views_in_a_torch_file_decode_unless_their_rows_are_broken(tmp_path):
    tensors, product = fp4("ModelOpt")
    swapped = {
        n: t.transpose(0, 1).contiguous().transpose(0, 1) for n, t in tensors.items() if t.ndim
    }
    torch.save(tensors | swapped, tmp_path / "a.pt")
    assert_bits(sc.load(tmp_path / "a.pt", dtype="float32")[W], product)
    torch.save(tensors | {W: tensors[W].mT.contiguous().mT}, tmp_path / "a.pt")
    with pytest.raises(sc.FileFormatError, match=S):
        sc.load(tmp_path / "a.pt", dtype="float32")


@pytest.mark.parametrize(
    ("scheme", "change"),
    [
        ("ModelOpt", {S: torch.ones(3, 10, 3).to(torch.float8_e4m3fn)}),
        ("ModelOpt", {S: torch.ones(3, 10, 6, dtype=torch.uint8)}),
        ("ModelOpt", {f"{S}_2": None}),
        ("ModelOpt", {f"{S}_2": torch.ones(2)}),
        ("ModelOpt", {"x.weight_global_scale": torch.ones(1)}),
        ("ModelOpt", {"x.comfy_quant": torch.ones(9, dtype=torch.uint8)}),
        ("packed MX", {W: torch.ones(1)}),
        ("packed MX", {PACKED: torch.ones(3, 10, 96, dtype=torch.uint8)}),
        ("gpt-oss", {f"{W}_blocks": torch.ones(3, 10, 6, 8, dtype=torch.uint8)}),
    ],
)
def test_a_layout_that_cannot_be_told_is_refused_but_loads_as_stored(path, scheme, change):
    tensors = {name: t for name, t in (fp4(scheme)[0] | change).items() if t is not None}
    save_file(tensors, path)
    with pytest.raises(sc.FileFormatError, match=S):
        sc.load(path, dtype="bfloat16")
    assert sc.load(path).keys() == tensors.keys()


def test_comfys_nvfp4_is_also_known_by_its_metadata(path):
    save_file(fp4("ModelOpt")[0], path, {"_quantization_metadata": "{}"})
    with pytest.raises(sc.FileFormatError, match="ComfyUI"):
        sc.load(path, dtype="bfloat16")


def test_integer_codes_with_wide_scales_load_as_stored(path):
    save_file(fp4("ModelOpt")[0] | {S: torch.ones(3, 10, 6)}, path)
    assert [t.dtype for t in sc.load(path, dtype="float16", names=[W, S]).values()] == ["u1", "f4"]


def test_a_request_that_would_spoil_a_scale_is_refused_before_any_write(path):
    weight = np.zeros(saved(path, "ModelOpt").shape, np.float32)
    with pytest.raises(sc.InvalidArgumentError, match=f"{S}_2.* twice"):
        sc.load(path, into={W: weight, f"{S}_2": np.zeros((), np.float32)})
    with pytest.raises(sc.InvalidArgumentError, match=S):
        sc.load(path, dtype="float8_e4m3fn")
    assert not weight.any()


@pytest.mark.parametrize("apart", [S, "x.weight_global_scale"])
def test_a_scale_may_be_in_another_shard_but_not_lost(tmp_path, apart):
    tensors, product = fp4("packed NV")
    first, second = (f"model-0000{n}-of-00002.safetensors" for n in (1, 2))
    homes = dict.fromkeys(tensors, first) | {apart: second}
    save_file({apart: tensors.pop(apart)}, tmp_path / second)
    save_file(tensors, tmp_path / first)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    assert_bits(sc.load(tmp_path, dtype="bfloat16", names=W)[W], product)
    with pytest.raises(sc.FileFormatError, match=f"{apart}' is not among"):
        sc.load(tmp_path / first, dtype="bfloat16")


def test_the_command_lists_and_verifies_a_renamed_weight(path, capsys):
    saved(path, "gpt-oss")
    assert main(["load", str(path), "--dtype", "bfloat16", "--verify"]) == 0
    assert "[3, 10, 96]" in capsys.readouterr().out


def test_the_scales_of_a_url_take_a_few_requests_in_all(path):
    codes, grid, product = quantized((2200, 2048), (128, 128))
    tensors, products = {W: codes, S: grid}, {W: product}
    for name in (f"expert.{n}.weight" for n in range(40)):
        more, products[name] = fp4("ModelOpt", (64, 256), name)
        tensors |= more
    save_file(tensors, path)
    with serving(path.parent) as server, sc.Checkpoint(f"{server.url}/{path.name}") as file:
        server.requests.clear()
        loaded = file.load(dtype="float32")
        assert len(server.requests) < 10  # Five are for the large weight's codes.
        assert server.sent < 1.05 * path.stat().st_size
    for name, product in products.items():
        assert np.array_equal(loaded[name].numpy(), product.numpy(), equal_nan=True)


@pytest.mark.parametrize("scheme", ["gpt-oss", "F4", "experts"])
@pytest.mark.parametrize("count", [150, pytest.param(20_000, marks=pytest.mark.soak)])
def test_any_damage_is_refused_or_decodes_as_it_verifies(path, scheme, count):
    saved(path, scheme, (2, 1, 32))
    chance, data, decoded = random.Random(count), path.read_bytes(), 0
    for _ in range(count):
        try:
            with sc.Checkpoint(io.BytesIO(damaged(data, chance))) as file:
                assert not list(differences(file, file.load(dtype="float32")))
                decoded += 1
        except sc.FileFormatError:
            pass
    assert 0 < decoded < count
