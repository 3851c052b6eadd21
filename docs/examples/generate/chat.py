"""From a prompt to the tokens of its reply, always choosing the likeliest."""

import json
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from .cache import Sequence
from .model import Model

# SmolLM2's chat template.
SYSTEM = (
    "<|im_start|>system\n"
    "You are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n"
)
TURN = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"


def read(path: str, name: str) -> str:
    """Read a text file of the model, which is a folder or hf://org/repo."""
    if path.startswith("hf://"):
        return Path(hf_hub_download(path.removeprefix("hf://"), name)).read_text("utf-8")
    return Path(path, name).read_text("utf-8")


class Chat:
    """Answers prompts one by one. They share the system prompt, which is computed once."""

    def __init__(self, path: str, device: str, context: int) -> None:
        config = json.loads(read(path, "config.json"))
        self.context = context
        self.end_token = config["eos_token_id"]
        tokenizer = Tokenizer.from_str(read(path, "tokenizer.json"))
        self.tokenizer = getattr(tokenizer, "compile", lambda: tokenizer)()  # From release 1.0 on.
        self.model = Model(path, config, context, device)
        self.system = Sequence()
        self.model.forward(self.tokenizer.encode(SYSTEM).ids, self.system)

    def reply(self, prompt: str, max_tokens: int) -> Iterator[int]:
        tokens = self.tokenizer.encode(TURN.format(prompt)).ids
        if (needed := self.system.length + len(tokens) + max_tokens) > self.context:
            raise ValueError(f"This reply needs a context of {needed} tokens, not {self.context}.")

        with self.model.cache.fork(self.system) as sequence:
            for _ in range(max_tokens):
                token = int(self.model.forward(tokens, sequence).argmax())
                yield token
                if token == self.end_token:
                    break
                tokens = [token]
