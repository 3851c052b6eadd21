"""Convert any checkpoint to safetensors, in bounded memory."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Mapping
from typing import Any

from storage_core._api.tensor import Tensor
from storage_core._base.sizes import format_bytes, parse_bytes
from storage_core._checkpoint import Checkpoint
from storage_core._checkpoint.formats import nesting, tree_record
from storage_core._checkpoint.formats.entries import Leaf
from storage_core._checkpoint.saving import save_flattened
from storage_core._checkpoint.text import is_text, quoted
from storage_core._cli.meter import Meter, counted
from storage_core.errors import InvalidArgumentError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SRC", help="any checkpoint that `load` reads")
    parser.add_argument(
        "target", metavar="DST", help="a path or URL: a file, or with --max-shard-size a folder"
    )
    parser.add_argument(
        "--dtype", metavar="T", help="convert the floating tensors, and decode quantized ones"
    )
    parser.add_argument("--max-shard-size", metavar="S", help="write shards, such as of 5GB")
    parser.add_argument("--variant", metavar="V", help="which of a folder's files, such as fp16")


def run(arguments: argparse.Namespace) -> int:
    if arguments.max_shard_size is not None:
        parse_bytes(arguments.max_shard_size, "--max-shard-size")
    with Checkpoint(arguments.source, variant=arguments.variant) as file:
        tensors = file.load(dtype=arguments.dtype, lazy=True)
        _refuse_encodings(file, tensors, arguments.dtype)
        record = _record(file._tree(reads_long_values=False), tensors)
        metadata = {_as_text(key): _as_text(value) for key, value in file.metadata.items()}
    with Meter() as meter:
        save_flattened(
            arguments.target,
            tree_record.Flattened(tensors, record),
            metadata=metadata or None,
            max_shard_size=arguments.max_shard_size,
            progress=meter.update,
        )
    print(f"Wrote {counted(len(tensors))}, {format_bytes(meter.done)}, in {meter.seconds:.3f} s.")
    return 0


def _refuse_encodings(file: Checkpoint, tensors: Mapping[str, Tensor], dtype: str | None) -> None:
    for name, info in file.items():
        if info.encoding is not None and tensors[name].dtype == "uint8":
            advice = "Decode it with --dtype." if dtype is None else "It cannot be decoded."
            raise InvalidArgumentError(
                f"Tensor {quoted(name)} is encoded as {info.encoding}, and would become bytes "
                f"that no reader understands. {advice}"
            )


def _record(tree: Any, tensors: Mapping[str, Tensor]) -> str | None:
    """Record the tree over the tensors as they are now: decoding drops some, and renames others."""
    try:
        marks = tree_record.flatten(tree, is_loaded=True).leaves
        tree = nesting.filled(tree, {name: marks.get(name, Leaf(name)) for name in tensors})
        return tree_record.flatten(tree, is_loaded=True).record
    except InvalidArgumentError as error:
        print(f"storage-core: the tensors are saved without their tree: {error}", file=sys.stderr)
        return None


def _as_text(value: Any) -> str:
    """safetensors holds only strings as metadata."""
    if is_text(value):
        return str(value)
    try:
        return json.dumps(value, default=quoted)
    except (TypeError, ValueError, RecursionError):
        return quoted(value)
