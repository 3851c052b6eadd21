"""A folder of `torch.distributed.checkpoint`, read without torch.

Its index, `.metadata`, is a pickle that places each block of a tensor, and each other value, in a
`.distcp` file. Each such item is what `torch.save` writes. The values are read at once, as they
may hold tensors too, and a block's item only when it is needed.
"""

from __future__ import annotations

import io
import itertools
import math
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeAlias

from storage_core._base import dtypes
from storage_core._base.layout import Axes
from storage_core._checkpoint.formats import nesting, pieces, pytorch, unpickling, zips
from storage_core._checkpoint.formats.checksums import Wrapper
from storage_core._checkpoint.formats.entries import (
    Encoding,
    Entry,
    Header,
    Leaf,
    about_tensor,
    are_sizes,
    checked_shape,
)
from storage_core._checkpoint.formats.pieces import Block
from storage_core._checkpoint.formats.torch_values import GLOBALS, itemsize_of
from storage_core._checkpoint.formats.unpickling import Global, Opaque
from storage_core._checkpoint.sources.base import Source
from storage_core._checkpoint.sources.cursor import truncated
from storage_core._checkpoint.text import is_text, quoted
from storage_core.errors import FileFormatError

INDEX = ".metadata"
SIGN = re.compile(rb"(?s)\x80[\x02-\x05].{1,12}torch\.distributed\.(_shard\.)?checkpoint\.metadata")

Opener: TypeAlias = Callable[[str], AbstractContextManager[Source]]
"""Gives a file that lies beside the index, and names it in any refusal."""

_MOST_INDEX_BYTES = 2**28
_DEEPEST = 100
_END_BYTES = 2048  # All of an item but a tensor's elements lies this near to one of its ends.


class _Item(NamedTuple):
    file: str
    start: int
    nbytes: int


def parse(index: Source, opener: Opener) -> Header:
    if index.size > _MOST_INDEX_BYTES:
        raise FileFormatError(f"the index is too large: {index.size} bytes, above 256 MiB.")
    rules = unpickling.Rules(GLOBALS, lambda identity: Opaque("persistent id", (identity,)))
    # An index takes more steps for each of its bytes than a file that holds tensors too.
    root = unpickling.load(io.BytesIO(index.read(0, index.size)), rules, 4 * index.size)
    listed, items = _field(root, "state_dict_metadata", dict), _items(root)
    if not all(map(is_text, listed)):
        raise FileFormatError("the index is damaged: a name is not text.")
    others = [name for name, about in listed.items() if not _is_tensor(about)]
    read = zips.for_each(index, others, lambda name: _read(opener, items, name, None))
    headers = dict(zip(others, read, strict=True))
    # A pickle can give one long list to any number of tensors.
    counts = [len(_field(about, "chunks", list)) for about in listed.values() if _is_tensor(about)]
    if sum(counts) > index.size:
        raise FileFormatError("the index is damaged: it lists more blocks than it has bytes.")
    entries: dict[str, Entry] = {}
    values: dict[str, Any] = {}
    for name, about in listed.items():
        if header := headers.get(name):
            assert header.tree is not None
            found, values[name] = header.entries, header.tree()[name]
        else:
            found, values[name] = {name: _tensor(index, opener, items, name, about)}, Leaf(name)
        if twice := [each for each in found if each in entries]:
            raise FileFormatError(f"two tensors collide: both would be named {quoted(twice[0])}.")
        entries |= found
    metadata = {k: v for header in headers.values() for k, v in header.metadata().items()}
    tree = _tree(values, root.state.get("planner_data"))
    return Header("torch", entries, lambda: nesting.filled(metadata, {}), tree=lambda: tree)


def _field(record: Any, name: str, kind: type) -> Any:
    state = record.state if type(record) is Opaque else None
    if not isinstance(state, dict) or not isinstance(state.get(name), kind):
        raise FileFormatError(f"the index is damaged: a record lacks its {name}.")
    return state[name]


def _is_tensor(about: Any) -> bool:
    return type(about) is not Opaque or not about.name.endswith(".BytesStorageMetadata")


def _items(root: Opaque) -> dict[tuple[str, Axes | None], _Item]:
    """Find each item by its name and, if it is a block, by its offset."""
    items = {}
    for key, place in _field(root, "storage_data", dict).items():
        name, offset = _field(key, "fqn", str), key.state.get("offset")
        file = _field(place, "relative_path", str)
        item = _Item(file, _field(place, "offset", int), _field(place, "length", int))
        if not (are_sizes(item[1:], 2) and (offset is None or are_sizes(offset, 64))):
            raise FileFormatError(f"the index is damaged: it has no place for {quoted(name)}.")
        if transforms := place.state.get("transform_descriptors"):
            raise FileFormatError(
                f"this torch.distributed.checkpoint is compressed or transformed by "
                f"{quoted(transforms)}, which we do not undo. Save it without extensions."
            )
        items[name, None if offset is None else tuple(offset)] = item
    # So a small folder cannot claim much memory.
    for one, other in itertools.pairwise(sorted(items.values())):
        if one.file == other.file and one.start + one.nbytes > other.start:
            raise FileFormatError(f"the index is damaged: two items of {quoted(one.file)} overlap.")
    return items


def _tensor(index: Source, opener: Opener, items: dict[Any, _Item], name: str, about: Any) -> Entry:
    match _field(about, "properties", Opaque).state:
        case (Global() | Opaque() as code, *_) | {"dtype": Global() | Opaque() as code}:
            kind = code.name.removeprefix("torch.")
        case _:
            raise FileFormatError(f"the index is damaged: {quoted(name)} has no dtype.")
    size, chunks = _field(about, "size", tuple), _field(about, "chunks", list)
    found = [(_field(c, "offsets", tuple), _field(c, "sizes", tuple)) for c in chunks]
    with about_tensor(name):
        shape = checked_shape(size)
        blocks = [Block(*map(checked_shape, each)) for each in found]
    if kind not in dtypes.NAMES:
        encoding = Encoding(kind, problem=f"has the unsupported dtype {quoted(kind)}.")
        return Entry(index, 0, math.prod(shape) * itemsize_of(kind), None, shape, encoding)
    dtype, blocks = dtypes.resolve(kind), [block for block in blocks if all(block.shape)]

    def open_block(block: Block) -> Entry:
        least = math.prod(block.shape) * dtype.itemsize
        return _read(opener, items, name, block.offset, least).entries[name]

    for block in blocks:
        _require_listed(items, name, block.offset)
    return pieces.assemble(index, name, dtype, shape, blocks, open_block)


def _require_listed(items: dict[Any, _Item], name: str, offset: Axes | None) -> None:
    if (name, offset) not in items:
        raise FileFormatError(f"the index is damaged: it has no place for {quoted(name)}.")


def _read(
    opener: Opener, items: dict[Any, _Item], name: str, offset: Axes | None, least: int = 0
) -> Header:
    """Parse an item as if it held `{name: value}`. With `least`, that is a tensor of that size."""
    _require_listed(items, name, offset)
    file, start, nbytes = items[name, offset]
    with opener(file) as source:
        if start + nbytes > source.size:
            raise FileFormatError(truncated(source.size, start + nbytes))
        window = _Window(source, start, nbytes)
        archive = zips.Archive(window)
        header = pytorch.parse_archive(archive, name) if pytorch.is_in(archive) else None
        if header is None or least > nbytes or (least and name not in header.entries):
            raise FileFormatError(f"it does not hold {quoted(name)} at byte {start}, as listed.")
        window.ends.clear()
        return header


class _Window(Wrapper):
    """An item as a file of its own.

    Attributes:
        ends: Its first and last bytes by position, which save requests while it is parsed.
    """

    def __init__(self, file: Source, start: int, size: int) -> None:
        super().__init__(file, start, size)
        if size <= 32 * _END_BYTES:
            self.ends = {0: file.read(start, size)}
        else:
            self.ends = {at: file.read(start + at, _END_BYTES) for at in (0, size - _END_BYTES)}

    def read_runs(self, memory: memoryview, position: int, offsets: list[int]) -> None:
        self._inner.read_runs(memory, self._start + position, offsets)

    def read(self, position: int, most: int) -> bytes:
        most = min(most, self.size - position)
        for at, data in self.ends.items():
            if at <= position <= position + most <= at + len(data):
                return data[position - at : position - at + most]
        return super().read(position, most)


def _tree(values: dict[str, Any], paths: Any) -> dict[str, Any]:
    """Put each value at its path, in which an integer is a place in a list. Else keep them flat."""
    if not isinstance(paths, dict):
        return values
    root = _Branch()
    for name, value in values.items():
        path, branch = paths.get(name, (name,)), root
        if type(path) is not tuple or not 0 < len(path) <= _DEEPEST:
            return values
        for depth, key in enumerate(path, 1):
            is_key = type(key) is str or (type(key) is int and 0 <= key < 2**32)
            if not is_key or type(branch) is not _Branch or (depth == len(path) and key in branch):
                return values
            branch = branch.setdefault(key, value if depth == len(path) else _Branch())
    return {key: _finished(child) for key, child in root.items()}


class _Branch(dict[Any, Any]):
    """A dict or list of the tree, which no saved value is mistaken for."""


def _finished(value: Any) -> Any:
    if type(value) is not _Branch:
        return value
    # An empty dict in a list is not saved, and leaves a hole.
    if all(type(key) is int and key < len(value) + 64 for key in value):
        return [_finished(value.get(place)) for place in range(max(value) + 1)]
    return {key: _finished(child) for key, child in value.items()}
