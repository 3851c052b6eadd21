"""SmolLM2 as a GGUF file, for the benchmark and for the tests with real programs."""

import json

import numpy as np

import storage_core as sc
from tests.support.parts import SMOLLM, need_checkpoint, need_module


def _config(name):
    with open(need_module("huggingface_hub").hf_hub_download(SMOLLM, name)) as file:
        return json.load(file)


def write_smollm_gguf(path, layers=None):
    """Write it in float16 with its vocabulary, under the names that llama.cpp knows."""
    gguf, config, tokenizer = need_module("gguf"), _config("config.json"), _config("tokenizer.json")
    layers = layers or config["num_hidden_layers"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types([gguf.TokenType.NORMAL] * len(vocabulary))
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in merges])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for name, tensor in sc.load(need_checkpoint(SMOLLM), dtype="float16").items():
        array = tensor.numpy() if tensor.ndim > 1 else tensor.numpy().astype(np.float32)
        if known := names.get_name(name, try_suffixes=[".weight"]):
            writer.add_tensor(known, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
