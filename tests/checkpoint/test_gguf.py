"""GGUF files load as the gguf package wrote them, and as it reads them."""

import struct
import sys

import numpy as np
import pytest

import storage_core as sc
from storage_core._checkpoint.verification import differences
from tests.checkpoint.samples import contents, noise
from tests.checkpoint.writers import write_gguf
from tests.support.parts import need_module

gguf = need_module("gguf")
TYPES = gguf.GGMLQuantizationType
# The package has Q8_1's size wrong.
QUANTIZED = [t.name for t, (n, _) in gguf.GGML_QUANT_SIZES.items() if n > 1 and t.name != "Q8_1"]
WITH_KERNELS = ["Q4_0", "Q8_0", "Q4_K", "Q5_K", "Q6_K"]
VALUES = np.random.default_rng(0).normal(size=(3, 700, 256)).astype(np.float32)
Q8 = gguf.quantize(VALUES, TYPES.Q8_0)
DECODED = gguf.dequantize(Q8, TYPES.Q8_0)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def test_metadata_and_plain_tensors_are_those_that_were_written(path):
    metadata = {"a": "Zoë", "b": -3, "c": 0.5, "d": True, "e": ["x", "", "重"], "f": [[1, 2], [3]]}
    dtypes = ("float16", "float32", "float64", "int8", "int16", "int32", "int64")
    arrays = {dtype: noise((2, 3, 5), dtype) for dtype in dtypes}
    halves = noise((3, 4), "bfloat16")
    write_gguf(path, {**arrays, "b": (halves.view("u1"), "BF16")}, metadata, alignment=128)
    for version in (b"\3", b"\2"):
        path.write_bytes(b"GGUF" + version + path.read_bytes()[5:])
        with sc.Checkpoint(path) as file:
            general = {"general.architecture": "llama", "general.alignment": 128}
            assert file.metadata == general | metadata
            assert contents(file.load()) == contents({**arrays, "b": halves})


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("kind", QUANTIZED)
def test_a_quantized_tensor_loads_as_bytes_or_decoded(path, kind):
    elements, nbytes = gguf.GGML_QUANT_SIZES[TYPES[kind]]
    blocks = noise((3, 2 * nbytes), "uint8")
    with sc.Checkpoint(write_gguf(path, {"w": (blocks, kind)})) as file:
        assert file["w"] == sc.TensorInfo((3, 2 * elements), None, blocks.nbytes, kind)
        assert contents(file.load()) == contents({"w": blocks})
        try:
            with np.errstate(all="ignore"):
                expected = gguf.dequantize(blocks, TYPES[kind])
        except NotImplementedError:
            with pytest.raises(sc.UnsupportedDTypeError, match=f"'w'.*cannot decode {kind}"):
                file.load(dtype="float32")
        else:
            np.testing.assert_array_equal(file.load(dtype="float32")["w"].numpy(), expected)


@pytest.mark.parametrize("key", [(), np.s_[1], np.s_[:, 5:90], np.s_[::-2, ::7]], ids=str)
def test_slices_of_a_quantized_tensor_load_on_every_device(device, path, key):
    with sc.Checkpoint(write_gguf(path, {"w": (Q8, "Q8_0")})) as file:
        assert contents(file.load(device, slices={"w": key})) == contents({"w": Q8[key]})
        halves = file.load(device, "float16", slices={"w": key})
        assert contents(halves) == contents({"w": DECODED[key].astype("float16")})


@pytest.mark.usefixtures("kernels")
def test_a_target_decides_whether_a_tensor_is_decoded(path):
    floats, raw = np.zeros(VALUES.shape[::-1]).T, np.zeros_like(Q8)
    write_gguf(path, {"a": (Q8, "Q8_0"), "b": (Q8, "Q8_0")})
    sc.load(path, dtype="float16", into={"a": floats, "b": raw})
    assert np.array_equal(floats, DECODED)
    assert np.array_equal(raw, Q8)
    with pytest.raises(sc.InvalidArgumentError, match="last axis"):
        sc.load(path, dtype="float32", slices={"a": np.s_[..., :32]})


@pytest.mark.parametrize("kind", [*WITH_KERNELS, "Q5_0"])
def test_only_decoding_without_a_kernel_needs_the_extra(path, monkeypatch, kernels, kind):
    from storage_core._checkpoint.formats import gguf as ours

    blocks = noise((3, gguf.GGML_QUANT_SIZES[TYPES[kind]][1]), "uint8") & 0xBF  # No NaN.
    expected = gguf.dequantize(blocks, TYPES[kind])
    write_gguf(path, {"w": (blocks, kind)})
    ours._decoder.cache_clear()
    monkeypatch.setitem(sys.modules, "gguf", None)
    assert sc.load(path)["w"].tobytes() == blocks.tobytes()
    if kernels and kind in WITH_KERNELS:
        with sc.Checkpoint(path) as file:
            for dtype in ("float32", "float8_e5m2"):
                loaded = file.load(dtype=dtype)
                assert loaded["w"].tobytes() == expected.astype(dtype).tobytes()
                assert not list(differences(file, loaded))
    else:
        with pytest.raises(sc.InvalidArgumentError, match=r"storage-core\[gguf\]"):
            sc.load(path, dtype="float32")


def test_splits_load_together_and_only_as_far_as_needed(path, tmp_path):
    arrays = {name: noise((2, 8), "float32", ord(name)) for name in "abcde"}
    write_gguf(path, arrays, {"first": 1}, split_max_tensors=2)
    first, second, third = sorted(tmp_path.iterdir())
    for named in (tmp_path, first, third):
        with sc.Checkpoint(named) as file:
            assert (file.metadata["first"], contents(file.load())) == (1, contents(arrays))
    third.write_bytes(second.read_bytes())
    with pytest.raises(sc.FileFormatError, match="not that split"):
        sc.load(first)
    third.unlink()
    assert list(sc.load(tmp_path, names="c")) == ["c"]
    with pytest.raises(sc.FileFormatError, match=f"{third.name}' is missing"):
        sc.load(tmp_path)
    with pytest.raises(sc.FileFormatError, match="split 1 of 3"):
        sc.load(first.rename(path))


def text(value):
    return struct.pack("<Q", len(value)) + value


def made(keys=(), tensors=(), body=b""):
    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(keys)) + b"".join(keys)
    for name, shape, kind, offset in tensors:
        header += text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)
    return header + bytes(-len(header) % 32) + body


def test_an_unknown_type_or_a_token_that_is_not_utf_8_blocks_nothing(path):
    token = text(b"token") + struct.pack("<I", 8) + text(b"\xff")
    tensors = [(b"new", [8], 99, 0), (b"q", [32], 9, 32), (b"w", [1], 24, 96)]
    path.write_bytes(made([token], tensors, bytes(96) + b"\7"))
    with sc.Checkpoint(path) as file:
        assert file.metadata["token"].encode("utf-8", "surrogateescape") == b"\xff"
        assert (file["new"].encoding, file["q"].nbytes) == ("type 99", 36)
        assert file.load(names="w")["w"].tobytes() == b"\7"
        with pytest.raises(sc.FileFormatError, match="'new' has the ggml type 99"):
            file.load()


def test_q2_0_loads_as_bytes(path):
    blocks = noise((3, 36), "uint8")
    path.write_bytes(made([], [(b"w", [128, 3], 42, 0)], blocks.tobytes()))
    with sc.Checkpoint(path) as file:
        assert file["w"] == sc.TensorInfo((3, 128), None, 108, "Q2_0")
        assert contents(file.load()) == contents({"w": blocks})


KEY = text(b"k")
BAD = {
    "big-endian": (b"GGUF\0\0\0\3" + bytes(16), "big-endian"),
    "count": (b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0), "claims"),
    "long string": (made([struct.pack("<Q", 2**62)]), "truncated"),
    "long array": (made([KEY + struct.pack("<IIQ", 9, 0, 2**40)]), "values"),
    "deep array": (made([KEY + struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 999]), "nested"),
    "value type": (made([KEY + struct.pack("<I", 77)]), "unknown type 77"),
    "key twice": (made([KEY + bytes(5)] * 2), "duplicate"),
    "alignment": (made([text(b"general.alignment") + struct.pack("<II", 4, 0)]), "power of two"),
    "axes": (made([], [(b"w", [1] * 65, 0, 0)]), "65 axes"),
    "vast": (made([], [(b"w", [2**40] * 2, 0, 0)]), "too large"),
    "cut": (made([], [(b"w", [2], 0, 0)], bytes(7)), "'w'.*truncated"),
    "half a block": (made([], [(b"w", [16], 8, 0)], bytes(34)), "not whole Q8_0"),
    "overlap": (made([], [(b"v", [9], 0, 0), (b"w", [1], 0, 32)], bytes(64)), "overlaps"),
    "misaligned": (made([], [(b"w", [1], 0, 4)], bytes(64)), "multiple of 32"),
}


@pytest.mark.parametrize(("data", "cause"), BAD.values(), ids=BAD)
def test_a_bad_file_is_refused_with_its_cause(path, data, cause):
    path.write_bytes(data)
    with pytest.raises(sc.FileFormatError, match=f"model.gguf: .*{cause}"):
        sc.load(path)
