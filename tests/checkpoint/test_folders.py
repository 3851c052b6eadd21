"""Which of a folder's files is taken, with and without a variant."""

import json

import numpy as np
import pytest

import storage_core as sc
from tests.checkpoint.writers import write

KIND_OF_SUFFIX = {"gguf": "gguf", "safetensors": "safetensors"} | dict.fromkeys(
    ("bin", "pth", "ckpt"), "torch"
)
UNET = "diffusion_pytorch_model"
FP16_SHARD = "model.fp16-00001-of-00002.safetensors"


def fill(folder, files):
    """Each file holds a tensor with its name. `index>shard` also lists that file in an index."""
    for index, _, name in (file.rpartition(">") for file in files.split()):
        (folder / name).parent.mkdir(exist_ok=True)
        write(KIND_OF_SUFFIX[name.rpartition(".")[2]], folder / name, {name: np.ones(1, "f4")})
        if index:
            (folder / index).write_text(json.dumps({"weight_map": {name: name}}))


@pytest.mark.parametrize(
    ("files", "variant", "expected"),
    [
        (f"{UNET}.safetensors {UNET}.fp16.safetensors", None, 0),
        (f"{UNET}.safetensors {UNET}.fp16.safetensors", "fp16", 1),
        ("unet.safetensors unet.fp16.safetensors unet.bin", None, 0),
        ("model.fp16.safetensors pytorch_model.bin", None, 1),
        ("value_head.safetensors pytorch_model.bin", None, 1),
        ("adapter_model.safetensors pytorch_model.bin", None, 1),
        ("adapter_model.safetensors pytorch_model.bin.index.json>a.bin", None, 1),
        ("adapter_model.safetensors consolidated.00.pth", None, 1),
        ("head.fp16.safetensors pytorch_model.fp16.bin", "fp16", 1),
        ("model.safetensors pytorch_model.bin", None, 0),
        ("model.safetensors model.pruned.safetensors", None, 0),
        ("mmproj-F16.gguf gemma-F16.gguf", "F16", 1),
        ("gemma.mmproj-f16.gguf gemma-Q8_0.gguf", None, 1),
        ("model.safetensors pytorch_model.fp16.bin", "fp16", 1),
        (f"model.safetensors.index.fp16.json>{FP16_SHARD}", None, 0),
        (f"model.safetensors.index.fp16.json>{FP16_SHARD} model.safetensors", None, 1),
        (f"model.safetensors.index.fp16.json>{FP16_SHARD} model.safetensors", "fp16", 0),
        (f"model.fp16.safetensors.index.json>{FP16_SHARD} model.safetensors", None, 1),
        ("unet.safetensors.fp16.index.json>unet-00001-of-00002.fp16.safetensors", None, 0),
        ("unet.safetensors.fp16.index.json>unet-00001-of-00002.fp16.safetensors", "fp16", 0),
        ("pytorch_model.bin.index.json>pytorch_model-00001-of-00002.bin x.gguf", None, 0),
        ("training_args.bin optimizer.bin adapter_model.bin", None, 2),
        ("consolidated.00.pth", None, 0),
        ("epoch=0-step=2.ckpt", None, 0),
        ("model.ckpt pruned.safetensors", None, 1),
        ("last.ckpt adapter_model.safetensors", None, 0),
        ("Q8_0/llama-Q8_0.gguf Q4_K_M/llama-Q4_K_M.gguf llama-F16.gguf", "q8_0", 0),
        ("Q8_0/llama.gguf mmproj-Q8_0.gguf", "Q8_0", 0),
        ("fp16/model.safetensors model.fp16.safetensors", "fp16", 1),
        ("llama-3.2-Q8_0.gguf", None, 0),
        ("llama-3.2-Q8_0.gguf llama-3.2-Q4_K_M.gguf", "q4_k_m", 1),
    ],
)
def test_a_folder_gives_the_checkpoint_that_was_meant(tmp_path, files, variant, expected):
    fill(tmp_path, files)
    assert list(sc.load(tmp_path, variant=variant)) == [files.split()[expected].split(">")[-1]]


@pytest.mark.parametrize(
    ("files", "variant", "cause"),
    [
        ("model.fp16.safetensors model.bf16.safetensors", None, "several.*bf16.*variant"),
        ("sd-v1.5.safetensors vae.safetensors", None, "several"),
        ("style_v1.safetensors style_v1.5.safetensors", None, "several"),
        ("last.ckpt best.ckpt", None, "several"),
        ("Q8_0/llama-F16.gguf Q8_0/llama-F32.gguf", "Q8_0", "several"),
        ("llama-3.gguf llama-3.1-8b.gguf", None, "several"),
        ("mmproj-F16.gguf gemma-Q8_0.gguf", "F16", "no variant 'F16'"),
        ("model.safetensors", "fp16", "no variant 'fp16', only.*model.safetensors"),
        ("pytorch_model-00001-of-00002.bin", None, "index is missing"),
    ],
)
def test_a_folder_that_leaves_doubt_is_refused(tmp_path, files, variant, cause):
    fill(tmp_path, files)
    with pytest.raises(sc.FileFormatError, match=cause):
        sc.load(tmp_path, variant=variant)


def test_a_variants_subfolder_is_found_at_a_url(tmp_path):
    fill(tmp_path, "Q8_0/llama-Q8_0.gguf")
    assert len(sc.load(f"local://{tmp_path}", variant="Q8_0")) == 1


def test_a_projector_loads_when_it_is_named(tmp_path):
    fill(tmp_path, "mmproj-F16.gguf")
    assert list(sc.load(tmp_path / "mmproj-F16.gguf", variant="F16")) == ["mmproj-F16.gguf"]


def test_a_variant_must_not_contradict_the_file_that_is_named(tmp_path):
    fill(tmp_path, "model.safetensors model.fp16.safetensors")
    assert len(sc.load(tmp_path / "model.fp16.safetensors", variant="fp16")) == 1
    with pytest.raises(sc.InvalidArgumentError, match="Name its folder"):
        sc.load(tmp_path / "model.safetensors", variant="fp16")
