"""What `torch.save` writes, read without torch: a pickle of views, and the storages beneath them.

Today's form is a zip archive. The legacy form is five pickles, and then each storage after its
length.
"""

from __future__ import annotations

import io
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from storage_core._base import dtypes, layout
from storage_core._checkpoint.formats import unpickling, zips
from storage_core._checkpoint.formats.entries import (
    Encoding,
    Entry,
    Fix,
    Header,
    about_tensor,
    are_sizes,
    checked_shape,
    swap_bytes,
)
from storage_core._checkpoint.formats.torch_values import (
    FOREIGN_DTYPES,
    GLOBALS,
    StoredStorage,
    StoredTensor,
    storage_of,
)
from storage_core._checkpoint.sources.base import Source
from storage_core._checkpoint.sources.cursor import MOST_HEADER_BYTES, Cursor, truncated
from storage_core._checkpoint.text import is_text, quoted
from storage_core.errors import FileFormatError

LEGACY = re.compile(rb"\x80[\x02-\x05][^\0]")

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_PICKLE = re.compile(r"[^/]*/data\.pkl")
_DEEPEST = 32
_MOST_VALUES = 2**20
# Tied and expanded views load apart, so a small file could otherwise claim any amount of memory.
_MOST_REPEATS, _FREE_BYTES = 128, 2**28
_FLAGS: dict[str, Fix] = {
    "conj": lambda elements: np.conjugate(elements, out=elements),
    "neg": lambda elements: np.negative(elements, out=elements),
}
_PLAIN = (str, int, float, complex, bytes, bytearray, type(None))


def is_in(archive: zips.Archive) -> bool:
    return any(map(_PICKLE.fullmatch, archive.members))


def parse_archive(archive: zips.Archive) -> Header:
    folder = next(filter(_PICKLE.fullmatch, archive.members)).removesuffix("data.pkl")
    if f"{folder}constants.pkl" in archive.members:
        raise FileFormatError(
            "this is a TorchScript archive, which holds code. If you trust it, open it with "
            "torch.jit.load and save its state_dict()."
        )

    def contents(name: str) -> bytes:
        if (size := archive.members[folder + name].file_size) > MOST_HEADER_BYTES:
            raise FileFormatError(f"{name} is too large: it has {size} bytes, above 100 MB.")
        source, start = archive.open(folder + name)
        return source.read(start, size)

    storages = _Storages()
    value = unpickling.load(io.BytesIO(contents("data.pkl")), storages.rules)
    members = []
    for key, nbytes in storages.sizes.items():
        members.append(member := f"{folder}data/{key}")
        if member not in archive.members or archive.members[member].file_size < nbytes:
            raise FileFormatError(
                f"the storage {quoted(member)} is missing, or has fewer than its {nbytes} bytes."
            )
    places = dict(zip(storages.sizes, archive.open_all(members), strict=True))
    is_swapped = f"{folder}byteorder" in archive.members and contents("byteorder") == b"big"
    return _header(archive.source, value, storages, places, (swap_bytes,) if is_swapped else ())


def parse_legacy(source: Source) -> Header:
    cursor, storages = Cursor(source), _Storages()
    magic = unpickling.load(cursor, storages.rules)
    if type(magic) is not int or magic != _LEGACY_MAGIC:
        raise FileFormatError("this is a Python pickle, but not one that torch.save wrote.")
    _version, _system, value, keys = (unpickling.load(cursor, storages.rules) for _ in range(4))
    is_listed = type(keys) is list and all(type(key) is str for key in keys)
    if not is_listed or len(keys) != len(storages.sizes) or set(keys) != storages.sizes.keys():
        raise FileFormatError("the pickle is damaged: it uses other storages than it lists.")
    places, end = {}, cursor.position
    for key in keys:
        places[key] = source, end + 8
        end += 8 + storages.sizes[key]
    if end > source.size:
        raise FileFormatError(truncated(source.size, end))
    if not zips.is_padding(source.read(end, 512)):
        raise FileFormatError(zips.SEVERAL)
    counts = zips.for_each(source, keys, lambda key: source.read(places[key][1] - 8, 8))
    for key, count in zip(keys, counts, strict=True):
        if int.from_bytes(count, "little") != storages.first[key].count:
            raise FileFormatError(f"the storage {quoted(key)} has another size than its tensors.")
    return _header(source, value, storages, places, ())


class _Storages:
    """The storages that a pickle has named so far, by key."""

    def __init__(self) -> None:
        self.first: dict[str, StoredStorage] = {}
        self.sizes: dict[str, int] = {}
        self.rules = unpickling.Rules(GLOBALS, self._add)

    def _add(self, identity: Any) -> StoredStorage:
        storage = storage_of(identity)
        self.first.setdefault(storage.key, storage)
        if self.sizes.setdefault(storage.key, storage.nbytes) != storage.nbytes:
            raise ValueError("a storage has two sizes")
        return storage


def _header(
    file: Source,
    value: Any,
    storages: _Storages,
    places: dict[str, tuple[Source, int]],
    fixes: tuple[Fix, ...],
) -> Header:
    entries: dict[str, Entry] = {}
    metadata: dict[str, Any] = {}

    def add(name: str, leaf: Any) -> None:
        if name in entries or name in metadata:
            raise FileFormatError(f"two values collide: both would be named {quoted(name)}.")
        if type(leaf) is StoredStorage:
            leaf = StoredTensor(leaf, leaf.dtype, 0, (leaf.count,), (1,))
        if type(leaf) is not StoredTensor:
            metadata[name] = leaf
            return
        with about_tensor(name):
            if not is_text(name):
                raise FileFormatError("has a name that is not valid Unicode.")
            entries[name] = _entry(leaf, *places[leaf.storage.key], fixes)

    _Flattener(add, file.stem).visit(None, value, 0)
    stored, claimed = sum(storages.sizes.values()), sum(e.nbytes for e in entries.values())
    if claimed > _MOST_REPEATS * stored + _FREE_BYTES:
        raise FileFormatError(
            f"its views would take {claimed} bytes, more than {_MOST_REPEATS} times the {stored} "
            "that it stores. Load it with torch, which keeps them as views."
        )
    return Header("torch", entries, metadata.copy)


def _entry(tensor: StoredTensor, source: Source, base: int, fixes: tuple[Fix, ...]) -> Entry:
    shape, offset, strides = checked_shape(tensor.shape), tensor.offset, tensor.strides
    if not (are_sizes(strides, len(shape)) and len(strides) == len(shape)):
        raise FileFormatError(f"has strides that do not suit its shape {shape}.")
    if not are_sizes([offset], 1):
        raise FileFormatError("has an offset that is not a count.")
    dtype, encoding = None, None
    if tensor.dtype in FOREIGN_DTYPES:
        itemsize = FOREIGN_DTYPES[tensor.dtype]
        encoding = Encoding(tensor.dtype, problem=f"has the unsupported dtype {tensor.dtype}.")
    else:
        dtype = dtypes.resolve(tensor.dtype)
        itemsize = dtype.itemsize
    count, strides = math.prod(shape), tuple(strides)
    end = (offset + layout.extent(shape, strides)[1]) * itemsize
    if count and end > tensor.storage.nbytes:
        raise FileFormatError(
            f"runs past its storage: it needs {end} bytes of {tensor.storage.nbytes}."
        )
    flags = {} if tensor.flags is None else tensor.flags
    if type(flags) is not dict or not flags.keys() <= _FLAGS.keys():
        raise FileFormatError("has flags other than conj and neg.")
    fixes += tuple(_FLAGS[flag] for flag, is_set in flags.items() if is_set)
    if tensor.dtype == "bool" and any(flags.values()):
        raise FileFormatError("is a negated or conjugated bool.")
    start = base + offset * itemsize
    return Entry(source, start, count * itemsize, dtype, shape, encoding, strides, fixes)


class _Flattener:
    """Names each leaf by its path. A list with no tensor or dict in it is one leaf.

    A pickle can hold one list in many places, or in itself, so each visit is counted.
    """

    def __init__(self, add: Callable[[str, Any], None], stem: str) -> None:
        self._add, self._stem = add, stem
        self._visits = 0

    def visit(self, name: str | None, value: Any, depth: int) -> None:
        self._count(len(name or "") // 64, depth)
        if type(value) is dict and (value or name is None):
            children: Any = value.items()
        elif type(value) in (list, tuple) and self._has_names(value, depth):
            children = enumerate(value)
        else:
            self._add(self._stem if name is None else name, self._leaf(value, depth))
            return
        for key, child in children:
            text = key if type(key) is str else quoted(key)
            self.visit(text if name is None else f"{name}.{text}", child, depth + 1)

    def _has_names(self, items: Any, depth: int) -> bool:
        self._count(len(items) // 8, depth)
        return any(
            type(item) in (dict, StoredTensor, StoredStorage)
            or (type(item) in (list, tuple) and self._has_names(item, depth + 1))
            for item in items
        )

    def _leaf(self, value: Any, depth: int) -> Any:
        if isinstance(value, (*_PLAIN, dict, StoredTensor, StoredStorage)):
            return value
        if type(value) in (list, tuple, set, frozenset):
            self._count(len(value) // 8, depth)
            return type(value)([self._leaf(item, depth + 1) for item in value])
        return value.name if type(value) is unpickling.Global else value.code

    def _count(self, extra: int, depth: int) -> None:
        self._visits += 1 + extra
        if depth > _DEEPEST:
            raise FileFormatError(f"the pickle is nested more than {_DEEPEST} levels deep.")
        if self._visits > _MOST_VALUES:
            raise FileFormatError(f"the pickle holds more than {_MOST_VALUES} values.")
