"""Print a language model's reply to each prompt. The first run downloads 270 MB.

Needs the `pocl` or `opencl` extra, the `hub` extra and tokenizers. From docs/examples:

    python -m generate "What is the capital of France?" --limit "86 MiB" --host-limit "32 MiB"
"""

import argparse
import sys

import storage_core as sc

from .chat import Chat

MODEL = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m generate", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("prompts", nargs="+", metavar="PROMPT")
    parser.add_argument("--model", default=MODEL, help="a folder, or hf://org/repo")
    parser.add_argument("--device", type=int, default=0, help="the index of an OpenCL device")
    parser.add_argument("--limit", help="the most device memory to use, such as '128 MiB'")
    parser.add_argument("--host-limit", help="the most host memory to use, such as '32 MiB'")
    parser.add_argument("--max-tokens", type=int, default=64, help="the longest reply")
    parser.add_argument("--context", type=int, default=256, help="the tokens that the cache holds")
    return parser.parse_args()


def main(arguments: argparse.Namespace) -> None:
    device = f"opencl:{arguments.device}"
    # With lazy weights, these lines are all that it takes to run a model larger than memory.
    sc.set_limit(device, arguments.limit, spill=True)
    sc.set_limit("cpu", arguments.host_limit, spill=arguments.host_limit is not None)

    chat = Chat(arguments.model, device, arguments.context)
    for prompt in arguments.prompts:
        tokens, shown = [], 0
        for token in chat.reply(prompt, arguments.max_tokens):
            tokens.append(token)
            # A character may span several tokens, and is unknown until its last.
            text = chat.tokenizer.decode(tokens).rstrip("\N{REPLACEMENT CHARACTER}")
            print(text[shown:], end="", flush=True)
            shown = len(text)
        print()

    stats = sc.memory_stats(device)
    peak, uploaded = stats.peak_bytes >> 20, stats.uploaded_bytes >> 20
    moved = f"{uploaded} MiB uploaded, {stats.disk_bytes} B on disk"
    print(f"[{peak} MiB on the device at most, {moved}]", file=sys.stderr)


if __name__ == "__main__":
    try:
        main(parse_arguments())
    except (sc.StorageError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")
