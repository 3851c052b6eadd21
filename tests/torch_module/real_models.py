"""The part of test_transformers.py that imports transformers, which takes seconds.

It runs in a process of its own, which forks for each check and for each run of the example.
"""

import io
import multiprocessing
import os
import signal
import time
from contextlib import redirect_stdout

import torch
import transformers

import storage_core as sc
import storage_core.torch as sct
from docs.examples import torch_offload, torch_resume
from tests.support.parts import SMOLLM, need_checkpoint


def smollm_generates_the_same_tokens_in_a_third_of_its_size(folder):
    limit, prompt = os.path.getsize(need_checkpoint(SMOLLM)) // 3, "What is the capital of France?"
    lazy = torch_offload.offloaded(limit)
    usual = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM)
    text = torch_offload.reply(lazy, prompt)
    assert text == torch_offload.reply(usual, prompt)
    assert "Paris" in text
    tokens = torch.tensor([[1, 2, 3]])
    assert torch.equal(lazy(tokens).logits, usual(tokens).logits)
    assert lazy.lm_head.weight is lazy.model.embed_tokens.weight
    stats = sc.memory_stats("cpu")
    assert (stats.peak_bytes <= limit, stats.disk_bytes) == (True, 0)


def lazy_pair(kind, config, folder):
    usual = kind(config).eval()
    sct.save(folder / "model.safetensors", usual.state_dict())
    with torch.device("meta"):
        lazy = kind(config).eval()
    sc.set_limit("cpu", sum(p.nbytes for p in usual.parameters()) // 3, spill=True)
    sct.load_model(lazy, folder / "model.safetensors", lazy=True)
    return usual, lazy


def an_encoder_decoder_generates_the_same_scores(folder):
    sizes = {"vocab_size": 256, "d_model": 64, "d_kv": 16, "d_ff": 128, "num_heads": 4}
    config = transformers.T5Config(**sizes, num_layers=2, decoder_start_token_id=0)
    options = {"num_beams": 2, "output_logits": True, "return_dict_in_generate": True}
    usual, lazy = (
        model.generate(torch.tensor([[5, 9, 200, 1]]), max_new_tokens=4, **options)
        for model in lazy_pair(transformers.T5ForConditionalGeneration, config, folder)
    )
    assert torch.equal(torch.stack(lazy.logits), torch.stack(usual.logits))


def vision_models_give_the_same_scores(folder):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    configs = {
        transformers.ViTForImageClassification: transformers.ViTConfig(
            **sizes, num_hidden_layers=3, image_size=32, patch_size=8
        ),
        transformers.ResNetForImageClassification: transformers.ResNetConfig(
            embedding_size=16, hidden_sizes=[64, 128], depths=[3, 3]
        ),
    }
    for kind, config in configs.items():
        usual, lazy = lazy_pair(kind, config, folder)
        images = torch.rand(2, 3, 32, 32)
        assert torch.equal(lazy(images).logits, usual(images).logits)


def a_killed_run_resumes_bit_for_bit(folder):
    class KilledAtStep6(io.StringIO):
        """By then the save of step 3 has landed, and that of step 6 has just begun."""

        def write(self, text):
            if text.startswith("step 6"):
                time.sleep(0.01)
                os.kill(os.getpid(), signal.SIGKILL)

    def train(path, log):
        with log or open(path.with_suffix(".log"), "w") as file, redirect_stdout(file):
            torch_resume.main(path)

    assert forked(train, folder / "whole.safetensors", None) == 0
    assert forked(train, folder / "cut.safetensors", KilledAtStep6()) == -signal.SIGKILL
    assert forked(train, folder / "cut.safetensors", None) == 0
    whole, rest = ((folder / f"{name}.log").read_text().splitlines() for name in ("whole", "cut"))
    assert rest in (whole[3:], whole[6:])
    assert rest[-1].startswith("weights")


def forked(function, *arguments):
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    process.start()
    process.join()
    return process.exitcode


def main(folder):
    transformers.BertModel  # noqa: B018 (what all models share is imported once, before the forks)
    checks = [
        smollm_generates_the_same_tokens_in_a_third_of_its_size,
        an_encoder_decoder_generates_the_same_scores,
        vision_models_give_the_same_scores,
        a_killed_run_resumes_bit_for_bit,
    ]
    failed = [check.__name__ for check in checks if forked(check, folder)]
    assert not failed, failed
