"""Scaled fp8 weights decode to the bits that torch computes, and scales are never cast."""

import json
import tracemalloc

import numpy as np
import pytest

import storage_core as sc
from storage_core._checkpoint import decoding, selecting
from storage_core._checkpoint.reading import read_all
from storage_core._checkpoint.scales import scale_of, scaled
from storage_core._checkpoint.shards import Shards
from storage_core._checkpoint.verification import differences
from storage_core._interop.external import wrap_array
from tests.support.parts import need_module

torch = need_module("torch")
save_file = need_module("safetensors.torch").save_file

W, S = "x.weight", "x.weight_scale_inv"


def quantized(shape, block, dtype="float8_e4m3fn", scale_dtype="float32"):
    """Return codes of every kind, their grid of scales, and torch's product in float32."""
    random = np.random.default_rng(0)
    codes = torch.from_numpy(random.integers(0, 256, shape, np.uint8)).view(getattr(torch, dtype))
    counts = [-(-length // size) for length, size in zip(shape, block, strict=True)]
    if scale_dtype in ("uint8", "float8_e8m0fnu"):
        grid = torch.from_numpy(random.integers(0, 255, counts, np.uint8))
        grid, factors = grid.view(getattr(torch, scale_dtype)), 2.0 ** (grid.double() - 127)
    else:
        factors = grid = torch.tensor(random.lognormal(-6, 4, counts)).to(
            getattr(torch, scale_dtype)
        )
    for axis, size in enumerate(block):
        factors = factors.repeat_interleave(size, axis).narrow(axis, 0, shape[axis])
    return codes, grid, codes.float() * factors.float()


def assert_bits(got, product, key=()):
    got = sc.astensor(got).to_numpy()
    expected = product.to(getattr(torch, got.dtype.name)).double().numpy()[key]
    with np.errstate(invalid="ignore"):
        got = got.astype(np.float64)
    np.testing.assert_array_equal(got, expected, strict=True)
    assert (np.signbit(got) == np.signbit(expected))[~np.isnan(got)].all()


@pytest.fixture
def product(path):
    codes, grid, product = quantized((300, 520), (128, 128))
    save_file({W: codes, S: grid, "x.input_scale": torch.tensor(2e-8), "b": torch.ones(3)}, path)
    return product


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_a_weight_is_decoded_and_its_scale_is_left_out(path, product, device, dtype):
    loaded = sc.load(path, device, dtype)

    assert_bits(loaded[W], product)
    kinds = {name: tensor.dtype.name for name, tensor in loaded.items()}
    assert kinds == {W: dtype, "b": dtype, "x.input_scale": "float32"}


@pytest.mark.parametrize(
    ("shape", "block", "stored_as", "name", "dtypes"),
    [
        ((9, 7), (9, 7), (), "x.scale_weight", ("float8_e5m2", "float32")),
        ((9, 7), (9, 7), (1,), "x.weight_scale", ("float8_e4m3fnuz", "float16")),
        ((9, 9), (1, 9), (9,), "x.weight_scale", ("float8_e5m2fnuz", "bfloat16")),
        ((9, 7), (1, 7), (9, 1), "x.weight_scale", ("float8_e4m3fn", "float64")),
        ((9, 7), (9, 1), (1, 7), "x.weight_scale", ()),
        ((4, 3, 2, 2), (1, 3, 2, 2), (4,), "x.weight_scale", ()),
        ((3, 130, 257), (1, 128, 128), (3, 2, 3), S, ()),
        ((5, 257), (128, 128), (1, 3), "x.scale", ("float8_e4m3fn", "float8_e8m0fnu")),
        ((40, 70), (1, 32), (40, 3), S, ("float8_e4m3fn", "uint8")),
        ((7,), (7,), (1, 1), S, ()),
        ((1, 1), (1, 1), (), S, ()),
        ((), (), (1,), S, ()),
        ((0, 7), (1, 7), (0, 1), S, ()),
    ],
)
def test_each_layout_decodes_and_verifies(path, device, shape, block, stored_as, name, dtypes):
    codes, grid, product = quantized(shape, block, *dtypes)
    save_file({W: codes, name: grid.reshape(stored_as)}, path)

    with sc.Checkpoint(path) as file:
        loaded = file.load(device, "float32")
        assert not list(differences(file, loaded))

    assert list(loaded) == [W]
    assert_bits(loaded[W], product)


KEYS = [np.s_[100:260], np.s_[:, 127:385], np.s_[::-3, 500:3:-7], np.s_[129], np.s_[None, :, 300]]


@pytest.mark.parametrize("key", [*KEYS, np.s_[299, 519], np.s_[5:5], np.s_[::299, ::519]], ids=str)
def test_slices_cut_the_decoded_weight(path, product, device, key):
    assert_bits(sc.load(path, device, "bfloat16", slices={W: key})[W], product, key)


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("key", [(), *KEYS], ids=str)
def test_a_slice_of_a_slice_decodes_from_its_entry_alone(path, product, key):
    shards, outer = Shards(path, None, None), np.s_[290:20:-1, 7:]
    entry = selecting.sliced(scaled(shards, W, scale_of(shards, W)), outer)
    entry = selecting.sliced(entry, key)
    mine = np.empty(entry.shape, np.float32)

    read_all([(entry, wrap_array(mine)[0])], lambda nbytes: None)

    shards.close()
    assert_bits(mine, torch.from_numpy(product.numpy()[outer][key].copy()))


def test_targets_with_any_strides_are_filled(path, product, device):
    target = sc.astensor(np.zeros((520, 600), np.float16)).to(device).T[::-2]
    sc.load(path, into={W: target})
    assert_bits(target, product)


def test_views_in_a_torch_file_decode(tmp_path, device):
    codes, grid, product = quantized((300, 520), (128, 128))
    wide = torch.zeros((530, 310), dtype=codes.dtype)
    wide[4:524, 3:303] = codes.T
    torch.save({W: wide[4:524, 3:303].T, S: grid.T.contiguous().T}, tmp_path / "a.pt")

    for key in ((), *KEYS):
        loaded = sc.load(tmp_path / "a.pt", device, "bfloat16", slices={W: key})
        assert_bits(loaded[W], product, key)


def test_a_weight_of_many_chunks_decodes_in_little_memory(path, device):
    codes, grid, product = quantized((2100, 4200), (128, 128))
    save_file({W: codes, S: grid}, path)
    target = sc.astensor(np.zeros(codes.shape, np.float32)).to(device)
    sc.load(path, into={W: target})  # Staging is allocated once.

    tracemalloc.start()
    sc.load(path, into={W: target})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert np.array_equal(target.to_numpy(), product.numpy(), equal_nan=True)
    assert peak < target.storage.nbytes // 2


@pytest.mark.parametrize(
    "settings",
    [
        {"weight_block_size": [100, 120]},
        {"config_groups": {"a": {"weights": {"block_structure": [100, 120], "group_size": None}}}},
    ],
)
def test_the_block_size_is_that_of_the_configuration(path, settings):
    codes, grid, product = quantized((200, 240), (100, 120))  # Blocks of 128 give this grid too.
    save_file({W: codes, S: grid}, path)
    config = {"limit": float("inf"), "quantization_config": settings}
    path.with_name("config.json").write_text(json.dumps(config))
    assert_bits(sc.load(path, dtype="float32")[W], product)


def test_a_scale_may_be_in_another_shard_but_not_lost(tmp_path):
    codes, grid, product = quantized((130, 130), (128, 128))
    homes = {W: "model-00001-of-00002.safetensors", S: "model-00002-of-00002.safetensors"}
    save_file({W: codes}, tmp_path / homes[W])
    save_file({S: grid}, tmp_path / homes[S])
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))

    assert_bits(sc.load(tmp_path, dtype="bfloat16", names=[W])[W], product)
    assert sc.load(tmp_path / homes[S], dtype="float16")[S].dtype == "float32"
    with pytest.raises(sc.FileFormatError, match=S):
        sc.load(tmp_path / homes[W], dtype="bfloat16")


def test_a_file_object_mapping_and_dry_run_agree(path, product):
    with path.open("rb") as file:
        assert_bits(sc.load(file, dtype="float16")[W], product)
    assert_bits(sc.load(path, dtype="float16", mmap=True)[W], product)
    assert list(sc.load(path, "meta", "float16")) == list(sc.load(path, "cpu", "float16"))


def test_weights_and_scales_load_as_stored_unless_they_are_decoded(path, product):
    stored = sc.load(path)
    mine = {name: sc.astensor(np.zeros_like(stored[name].numpy())) for name in (W, S)}
    sc.load(path, into=mine)
    named = sc.load(path, dtype="float16", names=[S, W])

    assert_bits(named[W], product)
    for loaded, names in (
        (mine, (W, S)),
        (sc.load(path, dtype="float8_e4m3fn"), (W, S)),
        (named, [S]),
    ):
        for name in names:
            assert loaded[name].numpy().tobytes() == stored[name].numpy().tobytes()


def test_only_the_scales_of_quantized_weights_are_not_cast(path):
    weights = {"a.qweight": "int32", "b.weight": "int8", "c.weight": "uint8", "d_blocks": "uint8"}
    weights |= {"e.o_proj.weight": "float8_e4m3fn", "f.weight": "float32"}
    kept = ["a.scales", "b.SCB", "b.weight_scale", "c.weight.absmax", "c.weight.quant_map"]
    kept += ["c.weight_scale_2", "d_scales", "e.k_scale", "e.o_proj.input_scale"]
    cast = ["a.bias", "f.scale", "f.weight_scale", "logit_scale", "e.layer_scale"]
    tensors = {name: np.ones(2, dtype) for name, dtype in weights.items()}
    sc.save(path, tensors | {name: np.float32([2e-8]) for name in kept + cast})

    loaded = sc.load(path, dtype="float16")

    assert [name for name in kept + cast if loaded[name].numpy()[0] == np.float32(2e-8)] == kept
    assert loaded["e.o_proj.weight"].numpy().tolist() == [1, 1]


def test_codes_that_bitsandbytes_keeps_in_floats_are_not_cast(path):
    sc.save(path, {W: np.ones(2, "bfloat16"), f"{W}.absmax": np.float32([2e-8])})
    loaded = sc.load(path, dtype="float16")
    assert (loaded[W].dtype, loaded[f"{W}.absmax"].dtype) == ("bfloat16", "float32")
    with pytest.raises(sc.DTypeMismatchError, match="absmax"):
        sc.load(path, into={W: np.zeros(2, np.float32)})


@pytest.mark.parametrize(
    "scales",
    [
        {S: torch.ones(4, 4)},
        {S: torch.ones(512)},
        {S: torch.ones(2, 4, 2)},
        {S: torch.ones(1, dtype=torch.int32)},
        {S: torch.ones(1), "x.weight_scale": torch.ones(1)},
        {S: torch.ones(1), "x.weight_scale_2": torch.ones(1)},
    ],
)
def test_a_layout_that_cannot_be_told_is_refused_but_loads_as_stored(path, scales):
    save_file({W: quantized((256, 512), (1, 1))[0], **scales}, path)
    with pytest.raises(sc.FileFormatError, match=S):
        sc.load(path, dtype="bfloat16")
    assert sc.load(path).keys() == {W, *scales}


@pytest.mark.usefixtures("product")
def test_a_request_that_would_spoil_a_scale_is_refused_before_any_write(path):
    weight, scale = np.zeros((300, 520), np.float32), np.zeros((3, 5), np.float32)
    with pytest.raises(sc.InvalidArgumentError, match=f"{S}.* twice"):
        sc.load(path, into={W: weight, S: scale})
    with pytest.raises(sc.DTypeMismatchError, match=S):
        sc.load(path, into={S: scale.astype(np.float16)})
    with pytest.raises(sc.InvalidArgumentError, match=S):
        sc.load(path, dtype="float8_e5m2")
    assert not weight.any()
    assert not scale.any()


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int64", "bool"])
def test_an_integer_dtype_is_refused(path, dtype):
    sc.save(path, {"w": np.float32([0.5])})
    with pytest.raises(sc.InvalidArgumentError, match="does not quantize"):
        sc.load(path, dtype=dtype)


@pytest.mark.usefixtures("product")
def test_verification_notices_a_decoder_that_takes_the_wrong_scales(path, monkeypatch):
    monkeypatch.setattr(decoding.Walk, "cells", lambda self, count: np.zeros(count, int))
    with sc.Checkpoint(path) as file:
        assert list(differences(file, file.load(dtype="bfloat16"))) == [W]
