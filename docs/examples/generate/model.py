"""A Llama model with tied embeddings, such as SmolLM2: its weights and its forward pass."""

from dataclasses import dataclass
from typing import Any

import numpy as np

import storage_core as sc

from .cache import PAGE_SIZE, PagedCache, Sequence
from .kernels import Kernels


@dataclass
class Layer:
    attention_norm: sc.Tensor
    qkv: list[sc.Tensor]
    output: sc.Tensor
    mlp_norm: sc.Tensor
    gate: sc.Tensor
    up: sc.Tensor
    down: sc.Tensor

    @classmethod
    def take_from(cls, weights: dict[str, sc.Tensor], index: int) -> "Layer":
        def take(name: str) -> sc.Tensor:
            return weights.pop(f"model.layers.{index}.{name}.weight")

        return cls(
            attention_norm=take("input_layernorm"),
            qkv=[take(f"self_attn.{part}_proj") for part in "qkv"],
            output=take("self_attn.o_proj"),
            mlp_norm=take("post_attention_layernorm"),
            gate=take("mlp.gate_proj"),
            up=take("mlp.up_proj"),
            down=take("mlp.down_proj"),
        )


class Model:
    """The weights on a device, with a cache for `context` tokens."""

    def __init__(self, path: str, config: dict[str, Any], context: int, device: str) -> None:
        self.device = device
        self.kernels = Kernels(config, device)

        weights = sc.load(path, device, "bfloat16", lazy=True)  # Each is read at its first use.
        self.embedding = weights["model.embed_tokens.weight"]
        self.norm = weights["model.norm.weight"]
        self.layers = [Layer.take_from(weights, i) for i in range(config["num_hidden_layers"])]

        self.kv_width = 2 * self.kernels.kv_heads * self.kernels.head_size
        pages = context // PAGE_SIZE + 2  # One to round up, and one for a fork's copy.
        self.cache = PagedCache(len(self.layers), pages, self.kv_width, device)

    def forward(self, tokens: list[int], sequence: Sequence) -> np.ndarray[Any, Any]:
        """Append `tokens` to `sequence`, and return the logits of the token to follow."""
        kernels, position = self.kernels, sequence.length
        slots = self.cache.extend(sequence, len(tokens))
        page_table = sc.astensor(sequence.pages, "int32", self.device)

        x = self.embedding.take(tokens, axis=0).to(dtype="float32")
        for layer, cache in zip(self.layers, self.cache.layers, strict=True):
            qkv = kernels.project(kernels.rms_norm(x, layer.attention_norm), layer.qkv)
            kernels.rope(qkv, position)
            cache.put(slots, qkv[:, -self.kv_width :], axis=0)
            kernels.add_linear(x, kernels.attend(qkv, cache, page_table, position), layer.output)

            hidden = kernels.swiglu(kernels.rms_norm(x, layer.mlp_norm), layer.gate, layer.up)
            kernels.add_linear(x, hidden, layer.down)

        logits = kernels.linear(kernels.rms_norm(x[-1:], self.norm), self.embedding)
        return logits[0].to_numpy()  # The download waits for all that was queued above.
