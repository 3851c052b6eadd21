"""The example engine gives the replies of transformers, also when the model does not fit."""

import gc
import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import storage_core as sc
from tests.support.parts import (
    SMOLLM,
    need_checkpoint,
    need_kernels,
    need_model_folder,
    need_module,
)
from tests.support.processes import ROOT, run_python

need_module("pyopencl")
need_module("tokenizers")

from docs.examples.generate.cache import PAGE_SIZE, Sequence  # noqa: E402
from docs.examples.generate.chat import Chat  # noqa: E402

DEVICE = "opencl:0"
REFERENCE = json.loads(Path(__file__).with_name("generate_reference.json").read_text())
REPLIES, MAX_TOKENS = REFERENCE["replies"], REFERENCE["max_tokens"]
CONTEXT = max(len(reply["prompt_tokens"]) for reply in REPLIES) + MAX_TOKENS


@pytest.fixture(scope="module")
def chat():
    return Chat(need_model_folder(SMOLLM), need_kernels(DEVICE), CONTEXT)


@pytest.fixture
def half():
    """Give half the size of the weights, and lift any limit afterwards."""
    yield os.path.getsize(need_checkpoint(SMOLLM)) // 2
    sc.set_limit(DEVICE, None)


def greedy_tokens(chat):
    return [list(chat.reply(reply["prompt"], MAX_TOKENS)) for reply in REPLIES]


def test_greedy_tokens_are_those_of_transformers(chat):
    free = sorted(chat.model.cache.free)
    assert chat.system.length > PAGE_SIZE, "each reply should share a page"
    assert chat.system.length % PAGE_SIZE, "each reply should copy a page"

    assert greedy_tokens(chat) == [reply["tokens"] for reply in REPLIES]
    assert sorted(chat.model.cache.free) == free


def test_logits_are_those_of_transformers(chat):
    reply = REPLIES[0]
    steps = [reply["prompt_tokens"], *([token] for token in reply["tokens"][:-1])]

    with chat.model.cache.fork(Sequence()) as sequence:
        logits = [chat.model.forward(tokens, sequence).max() for tokens in steps]

    assert logits == pytest.approx(reply["logits"], abs=2e-3)


def test_half_the_memory_gives_the_same_tokens_and_keeps_part_of_the_model(chat, half):
    gc.collect()
    sc.set_limit(DEVICE, half, spill=True)
    sc.reset_peak(DEVICE)
    before = sc.memory_stats(DEVICE)

    assert greedy_tokens(chat) == [reply["tokens"] for reply in REPLIES]

    after = sc.memory_stats(DEVICE)
    steps = sum(len(reply["tokens"]) for reply in REPLIES)
    assert after.peak_bytes <= half
    assert half <= (after.uploaded_bytes - before.uploaded_bytes) / steps < 1.6 * half


def test_the_model_quantized_to_block_fp8_loads_as_torch_decodes_it_and_answers(tmp_path):
    torch, files = need_module("torch"), need_module("safetensors.torch")
    for name in ("config.json", "tokenizer.json"):
        shutil.copy(need_checkpoint(SMOLLM, name), tmp_path)
    stored = files.load_file(need_checkpoint(SMOLLM))
    expected = stored.copy()
    for name in [name for name in stored if name.endswith("proj.weight")]:
        weight = stored[name].float()
        grid = torch.nn.functional.max_pool2d(weight.abs()[None], 128, ceil_mode=True)[0] / 448
        scales = torch.kron(grid, torch.ones(128, 128))[: len(weight), : weight.shape[1]]
        stored[name], stored[f"{name}_scale_inv"] = (weight / scales).to(torch.float8_e4m3fn), grid
        expected[name] = (stored[name].float() * scales).bfloat16()
    files.save_file(stored, tmp_path / "model.safetensors")

    loaded = sc.load(tmp_path, need_kernels(DEVICE), "bfloat16")
    assert loaded.keys() == expected.keys() < stored.keys()
    for name, weight in expected.items():
        assert np.array_equal(loaded.pop(name).to_numpy().view("i2"), weight.view(torch.int16)), (
            name
        )

    chat = Chat(str(tmp_path), DEVICE, CONTEXT)
    assert "Paris" in chat.tokenizer.decode(list(chat.reply("What is the capital of France?", 8)))


def test_a_reply_that_could_outgrow_the_cache_is_refused(chat):
    with pytest.raises(ValueError, match=f"needs a context of {CONTEXT + 1} tokens"):
        next(chat.reply(REPLIES[1]["prompt"], MAX_TOKENS + 1))


def test_the_command_replies_under_both_limits_and_writes_no_weight(half):
    need_kernels(DEVICE)
    need_model_folder(SMOLLM)  # Fills the cache that hf:// reads.
    third = half * 2 // 3
    arguments = [REPLIES[0]["prompt"], f"--limit={third} B", "--host-limit=32 MiB"]
    program = f"""
        import runpy, sys
        sys.argv[1:] = {arguments!r}
        runpy.run_module("generate", run_name="__main__")
    """

    result = run_python(program, path=[ROOT / "docs/examples"], env={"HF_HUB_OFFLINE": "1"})

    assert result.stdout == REPLIES[0]["text"] + "\n"
    assert int(re.search(r"(\d+) MiB on the device", result.stderr)[1]) <= third >> 20
    assert ", 0 B on disk]" in result.stderr
