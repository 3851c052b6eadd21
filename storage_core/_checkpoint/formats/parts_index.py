"""The index of a checkpoint that many writers saved: where each block of each tensor lies.

docs/saving.md defines the format, which must stay readable for ever.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from storage_core._base import dtypes
from storage_core._base.layout import Axes
from storage_core._checkpoint.formats import pieces, safetensors
from storage_core._checkpoint.formats.entries import Entry, Header, about_tensor, checked_shape
from storage_core._checkpoint.formats.pieces import Block
from storage_core._checkpoint.sources.base import Source
from storage_core._checkpoint.text import is_text, printable, quoted
from storage_core.errors import FileFormatError

KEY, VERSION = "storage_core.parts", 1

_AXES = r"\[((?:\d{1,19}(?:,\d{1,19}){0,63})?)\]"
_WHOLE = re.compile(rf"(\w+){_AXES}", re.ASCII)
_BLOCK = re.compile(rf"(\d{{1,9}}){_AXES}{_AXES}", re.ASCII)
_NAMES = {code: name for name, code in safetensors.CODES.items()}


class Tiled(NamedTuple):
    """A whole tensor, with the name of its dtype, and the file that holds each of its blocks."""

    dtype: str
    shape: Axes
    files: dict[Block, str]


def encode(
    tensors: Mapping[str, Tiled], record: str | None, metadata: Mapping[str, str]
) -> dict[str, Any]:
    numbers: dict[str, int] = {}
    listed = {}
    for name, (dtype, shape, files) in tensors.items():
        words = [safetensors.CODES[dtype] + _spelled(shape)]
        for (offset, lengths), file in files.items():
            number = numbers.setdefault(file, len(numbers))
            words.append(f"{number}{_spelled(offset)}{_spelled(lengths)}")
        listed[name] = " ".join(words)
    fields = {"files": list(numbers), "tensors": listed, "tree": record, "metadata": metadata}
    return {KEY: VERSION, **fields}


def parse(source: Source, index: dict[str, Any], header_of: Callable[[str], Header]) -> Header:
    """Describe the tensors. A file's header is asked for only when a block in it is needed."""
    if type(index[KEY]) is not int or index[KEY] != VERSION:
        raise FileFormatError(
            f"this index of parts has version {quoted(index[KEY])}, and this release reads version "
            f"{VERSION}. Upgrade storage-core."
        )
    match [index.get(key) for key in ("files", "tensors", "tree", "metadata")]:
        case list(files), dict(listed), str() | None as record, dict(metadata) if all(
            map(is_text, [*files, *listed, *listed.values(), *metadata, *metadata.values()])
        ) and len(set(files)) == len(files):
            entries = {n: _entry(source, n, text, files, header_of) for n, text in listed.items()}
            return Header("safetensors", entries, metadata.copy, record=lambda: record)
    raise FileFormatError("the index of parts is damaged: it needs files, tensors and metadata.")


def _entry(
    source: Source, name: str, text: str, files: list[str], header_of: Callable[[str], Header]
) -> Entry:
    first, *words = text.split(" ")
    whole, found = _WHOLE.fullmatch(first), list(filter(None, map(_BLOCK.fullmatch, words)))
    numbers = [int(each[1]) for each in found]
    is_placed = len(set(numbers)) == len(words) and max(numbers, default=-1) < len(files)
    with about_tensor(name):
        if not (whole and whole[1] in _NAMES and is_placed):
            raise FileFormatError(f"needs a dtype, a shape and blocks, but has {quoted(text)}.")
        dtype, shape = dtypes.resolve(_NAMES[whole[1]]), checked_shape(_axes(whole[2]))
    blocks = [Block(_axes(each[2]), _axes(each[3])) for each in found]
    homes = dict(zip(blocks, numbers, strict=True))

    def open_block(block: Block) -> Entry:
        entry = header_of(file := files[homes[block]]).entries.get(name)
        if entry is None or type(entry.source) is pieces.Pieces:
            raise FileFormatError(
                f"{printable(source.name)}: tensor {quoted(name)} is missing from {quoted(file)}."
            )
        return entry

    return pieces.assemble(source, name, dtype, shape, blocks, open_block)


def _spelled(axes: Axes) -> str:
    return f"[{','.join(map(str, axes))}]"


def _axes(text: str) -> Axes:
    return tuple(map(int, text.split(","))) if text else ()
