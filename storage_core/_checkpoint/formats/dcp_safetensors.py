"""The safetensors layout of `torch.distributed.checkpoint`: files from each rank, and no index.

A file's metadata says where each of its blocks starts. Nothing gives a tensor's whole shape or
the number of ranks, so every sign of a missing file is looked for.
"""

from __future__ import annotations

import re
from collections import defaultdict
from typing import Any, NamedTuple

from storage_core._checkpoint.formats import pieces
from storage_core._checkpoint.formats.entries import (
    Encoding,
    Entry,
    Header,
    about_tensor,
    are_sizes,
    checked_shape,
)
from storage_core._checkpoint.formats.pieces import Block
from storage_core._checkpoint.text import parse_object, quoted
from storage_core.errors import FileFormatError

NAME = re.compile(r"shard-(?P<rank>\d{5})-model-(?P<file>\d{5})-of-(?P<files>\d{5})\.safetensors")
_OFFSETS = "DCP_SHARDING_INFO"


class _Stored(NamedTuple):
    block: Block
    entry: Entry
    rank: int


def join(headers: dict[str, Header]) -> Header:
    """Make one checkpoint of the files whose names match `NAME`."""
    stored, files, totals = defaultdict(list), defaultdict(set), set()
    for file, header in headers.items():
        rank, number, total = map(int, NAME.findall(file)[0])
        files[rank].add(number)
        totals.add(total)
        for name, block in _blocks(file, header).items():
            stored[name].append(_Stored(block, header.entries[name], rank))
    if len(totals) > 1:
        raise FileFormatError(f"the folder holds several checkpoints: {quoted(list(headers))}.")
    _require_all(files, totals.pop(), [{each.rank for each in its} for its in stored.values()])
    metadata = next(iter(headers.values())).metadata()
    del metadata[_OFFSETS]
    return Header("safetensors", {n: _whole(n, its) for n, its in stored.items()}, metadata.copy)


def _blocks(file: str, header: Header) -> dict[str, Block]:
    text = header.metadata().get(_OFFSETS) if header.format == "safetensors" else None
    listed: Any = {} if text is None else parse_object(text.encode(), _OFFSETS)
    blocks = {}
    for name, entry in header.entries.items():
        offset = listed[name].get("saved_offsets") if type(listed.get(name)) is dict else None
        if are_sizes(offset, len(entry.shape)) and len(offset or ()) == len(entry.shape):
            blocks[name] = Block(tuple(offset or ()), entry.shape)
    if text is None or len(blocks) < len(header.entries):
        raise FileFormatError(f"the {_OFFSETS} of {quoted(file)} is missing or damaged.")
    return blocks


def _require_all(files: dict[int, set[int]], total: int, groups: list[set[int]]) -> None:
    """Raise unless the `files` of each rank seem complete. The ranks of a group share a tensor."""
    if len(files) == 1 and 1 in files:
        raise FileFormatError(
            "the folder holds only the first rank's part of a torch.distributed.checkpoint, and "
            "nothing in it says how many ranks there were. Add the files of the others, or name "
            "one file to load that alone."
        )
    absent = [f"shard-{rank:05}-*" for rank in range(1, max(files)) if rank not in files]
    numbers = set[int]().union(*files.values())
    absent += [f"*-model-{n:05}-of-{total:05}" for n in range(1, total + 1) if n not in numbers]
    for group in set(map(frozenset, groups)):
        shared = set[int]().union(*[files[rank] for rank in group])
        absent += [f"shard-{r:05}-model-{n:05}-*" for r in group for n in shared - files[r]]
    if absent:
        raise FileFormatError(
            f"the shard {quoted(min(absent))} of this torch.distributed.checkpoint is missing. "
            "Download it, or name one file to load that alone."
        )


def _whole(name: str, stored: list[_Stored]) -> Entry:
    first = stored[0].entry
    if len({(e.dtype, e.encoding, len(e.shape)) for _, e, _ in stored}) > 1:
        raise FileFormatError(f"the pieces of tensor {quoted(name)} differ in dtype or in axes.")
    ends = [[o + n for o, n in zip(*each.block, strict=True)] for each in stored]
    with about_tensor(name):
        shape = checked_shape([max(axis) for axis in zip(*ends, strict=True)])
    if len(stored) == 1 and shape == first.shape:
        return first
    if first.dtype is None:
        assert first.encoding is not None
        problem = f"is {quoted(first.encoding.name)} in several pieces, which we cannot join."
        nbytes = sum([each.entry.nbytes for each in stored])
        encoding = Encoding(first.encoding.name, problem=problem)
        return Entry(first.source, 0, nbytes, None, shape, encoding)
    blocks, entries = [each.block for each in stored], {b: entry for b, entry, _ in stored}
    return pieces.assemble(first.source, name, first.dtype, shape, blocks, entries.__getitem__)
