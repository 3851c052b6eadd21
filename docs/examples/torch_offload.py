"""Generate with an unmodified transformers model, in a third of the memory that its weights take.

Needs torch, transformers, accelerate and the `hub` extra. The first run downloads 270 MB.

    python torch_offload.py "What is the capital of France?" --limit "85 MiB"
"""

import argparse

from accelerate import init_empty_weights
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import storage_core as sc
import storage_core.torch as sct

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def offloaded(limit):
    with init_empty_weights():
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(MODEL))
    model.tie_weights()  # init_empty_weights unties them.

    sc.set_limit("cpu", limit, spill=True)
    sct.load_model(model, f"hf://{MODEL}", lazy=True)
    return model.eval()


def reply(model, prompt, max_tokens=24):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
    )
    tokens = model.generate(**inputs.to(model.device), max_new_tokens=max_tokens, do_sample=False)
    return tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt")
    parser.add_argument("--limit", default="85 MiB", help="the most memory for the weights")
    arguments = parser.parse_args()
    print(reply(offloaded(arguments.limit), arguments.prompt))
    print(f"[{sc.memory_stats('cpu').peak_bytes >> 20} MiB of weights in memory at most]")
