"""Checkpoints in a real S3 server, and from llama.cpp. `nox -s checkpoints` installs both."""

import os
import shutil
import subprocess

import numpy as np
import pytest

import storage_core as sc
from tests.checkpoint.models import write_smollm_gguf
from tests.checkpoint.samples import MIB, contents, noise, write_shards
from tests.checkpoint.seaweedfs import serving_s3
from tests.checkpoint.writers import KINDS, write
from tests.support.parts import missing, need_module

pytestmark = pytest.mark.programs

ARRAYS = {"w": noise((5 * MIB // 256, 256), "float32"), "n": noise((3,), "int64")}


def program(name):
    return shutil.which(name, path=os.environ.get("PROGRAMS")) or missing(f"{name} is missing")


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with serving_s3(program("weed"), tmp_path_factory.mktemp("seaweedfs")) as started:
        yield started


@pytest.mark.parametrize("kind", KINDS)
def test_every_format_loads_from_s3_whole_and_in_part(s3, tmp_path, kind):
    system, options = s3
    system.put(str(write(kind, tmp_path / "file", ARRAYS)), f"models/{kind}")
    with sc.Checkpoint(f"s3://models/{kind}", storage_options=options) as file:
        assert contents(file.load()) == contents(ARRAYS)
        rows = file.load(slices={"w": np.s_[9000:9100]})["w"]
    assert rows.tobytes() == ARRAYS["w"][9000:9100].tobytes()


@pytest.mark.parametrize("key", ["plain", "a b+c%2F=é'&#.safetensors"])
def test_s3_takes_our_signed_urls(s3, tmp_path, monkeypatch, key):
    system, options = s3
    system.pipe(f"models/{key}", write("safetensors", tmp_path / "file", ARRAYS).read_bytes())
    monkeypatch.delattr("storage_core._checkpoint.sources.remote.RemoteFile")
    assert contents(sc.load(f"s3://models/{key}", storage_options=options)) == contents(ARRAYS)


def test_a_folder_of_shards_loads_from_s3(s3, tmp_path):
    system, options = s3
    write_shards(tmp_path, {"a": {"w": ARRAYS["w"]}, "b": {"n": ARRAYS["n"]}})
    for name in os.listdir(tmp_path):
        system.put(str(tmp_path / name), f"models/folder/{name}")
    for url in ("s3://models/folder", "s3://models/folder/"):
        assert contents(sc.load(url, storage_options=options)) == contents(ARRAYS)


def test_a_missing_object_a_wrong_key_and_a_replaced_object_are_errors(s3, path):
    system, options = s3

    def upload(step):
        sc.save(path, {"w": ARRAYS["w"][::step]})
        system.put(str(path), "models/changing")

    upload(1)
    with pytest.raises(FileNotFoundError, match="s3://models/absent"):
        sc.load("s3://models/absent", storage_options=options)
    with pytest.raises(PermissionError, match="s3://models/changing"):
        sc.load("s3://models/changing", storage_options={**options, "secret": "wrong"})
    with pytest.raises((sc.FileFormatError, OSError), match=r"changed while|no longer exist"):
        sc.load(
            "s3://models/changing",
            storage_options=options,
            progress=lambda done, _: done or upload(-1),
        )
    reloaded = sc.load("s3://models/changing", storage_options=options)
    assert contents(reloaded) == contents({"w": ARRAYS["w"][::-1]})


@pytest.mark.parametrize("kind", ["Q4_0", "Q8_0", "Q5_K_S"])
def test_the_other_types_with_kernels_decode_as_llama_cpp_wrote_them(tmp_path, kind):
    gguf, quantized = need_module("gguf"), tmp_path / "q.gguf"
    plain = write_smollm_gguf(tmp_path / "f16.gguf", layers=1)
    subprocess.run([program("llama-quantize"), plain, quantized, kind, "2"], check=True)
    tensors = [t for t in gguf.GGUFReader(quantized).tensors if t.tensor_type.name == kind[:4]]
    decoded = sc.load(quantized, dtype="float32")
    assert tensors
    for tensor in tensors:
        expected = gguf.dequantize(tensor.data, tensor.tensor_type)
        assert decoded[tensor.name].tobytes() == expected.tobytes()


def test_a_model_that_llama_cpp_quantized_and_split_loads_as_the_gguf_package_reads_it(tmp_path):
    gguf, folder = need_module("gguf"), tmp_path / "splits"
    plain, quantized = write_smollm_gguf(tmp_path / "f16.gguf"), tmp_path / "q.gguf"
    folder.mkdir()
    subprocess.run([program("llama-quantize"), plain, quantized, "Q4_K_M", "2"], check=True)
    split = [
        program("llama-gguf-split"),
        "--split-max-tensors",
        "100",
        quantized,
        folder / "smollm-Q4_K_M",
    ]
    subprocess.run(split, check=True)
    assert len(os.listdir(folder)) == 3
    theirs = gguf.GGUFReader(quantized)
    with sc.Checkpoint(folder, variant="Q4_K_M") as file:
        raw, decoded = file.load(), file.load(dtype="float32")
        assert list(file) == [tensor.name for tensor in theirs.tensors]
        assert {"Q4_K", "Q6_K"} <= {info.encoding for info in file.values()}
        for key, field in theirs.fields.items():
            assert key.startswith("GGUF.") or file.metadata[key] == field.contents()
    for tensor in theirs.tensors:
        assert np.array_equal(raw[tensor.name].numpy(), tensor.data)
        expected = gguf.dequantize(tensor.data, tensor.tensor_type)
        assert np.array_equal(decoded[tensor.name].numpy(), expected)
