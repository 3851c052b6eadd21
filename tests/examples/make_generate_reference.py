"""Writes generate_reference.json: the greedy replies that transformers gives, in float32.

    pip install transformers && python tests/examples/make_generate_reference.py

No test runs this, so the tests do not need transformers.
"""

import json
from pathlib import Path

import torch
import transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["What is the capital of France?", "List the days of the week."]
MAX_TOKENS = 24


def reply_to(prompt, model, tokenizer):
    chat = [{"role": "user", "content": prompt}]
    inputs = tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )
    output = model.generate(
        **inputs,
        do_sample=False,
        max_new_tokens=MAX_TOKENS,
        output_logits=True,
        return_dict_in_generate=True,
    )
    tokens = output.sequences[0, inputs["input_ids"].shape[1] :].tolist()
    best, second = torch.cat(output.logits).topk(2).values.T
    return {
        "prompt": prompt,
        "prompt_tokens": inputs["input_ids"][0].tolist(),
        "text": tokenizer.decode(tokens, skip_special_tokens=True),
        "tokens": tokens,
        "logits": [round(logit, 4) for logit in best.tolist()],
        # Far above float32's rounding, or another order of summing could choose another token.
        "smallest_margin": round((best - second).min().item(), 4),
    }


def main():
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    reference = {
        "command": "python tests/examples/make_generate_reference.py",
        "model": MODEL,
        "transformers": transformers.__version__,
        "torch": torch.__version__,
        "max_tokens": MAX_TOKENS,
        "replies": [reply_to(prompt, model, tokenizer) for prompt in PROMPTS],
    }
    Path(__file__).with_name("generate_reference.json").write_text(
        json.dumps(reference, indent=1) + "\n"
    )


if __name__ == "__main__":
    main()
