"""What `torch.save` writes, read without torch: a pickle of views, and the storages beneath them.

Today's form is a zip archive. The legacy form is five pickles, and then each storage after its
length.
"""

from __future__ import annotations

import io
import math
import re
from typing import Any

import numpy as np

from storage_core._base import dtypes, layout
from storage_core._checkpoint.formats import nesting, torch_tree, unpickling, zips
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
    GLOBALS,
    StoredStorage,
    StoredTensor,
    itemsize_of,
    storage_of,
)
from storage_core._checkpoint.sources.base import Source
from storage_core._checkpoint.sources.cursor import MOST_HEADER_BYTES, Cursor, truncated
from storage_core._checkpoint.text import is_text, quoted
from storage_core.errors import FileFormatError

LEGACY = re.compile(rb"\x80[\x02-\x05][^\0]")

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_PICKLE = re.compile(r"[^/]*/data\.pkl")
# Tied and expanded views load apart, so a small file could otherwise claim any amount of memory.
_MOST_REPEATS, _FREE_BYTES = 128, 2**28
_FLAGS: dict[str, Fix] = {
    "conj": lambda elements: np.conjugate(elements, out=elements),
    "neg": lambda elements: np.negative(elements, out=elements),
}
_ADVICE = {"meta": "was saved from the meta device, so the file has no values for it."}


def is_in(archive: zips.Archive) -> bool:
    return any(map(_PICKLE.fullmatch, archive.members))


def parse_archive(archive: zips.Archive, name: str | None = None) -> Header:
    """With a `name`, the archive is read as if it held `{name: value}`."""
    folder = next(filter(_PICKLE.fullmatch, archive.members)).removesuffix("data.pkl")
    if f"{folder}constants.pkl" in archive.members:
        raise FileFormatError(
            "this is a TorchScript archive, which holds code. If you trust it, open it with "
            "torch.jit.load and save its state_dict()."
        )

    def contents(name: str) -> bytes:
        size = archive.members[folder + name].file_size
        if size > max(MOST_HEADER_BYTES, archive.source.size):
            raise FileFormatError(
                f"{name} is too large: it inflates to {size} bytes, above 100 MB."
            )
        source, start = archive.open(folder + name)
        return source.read(start, size)

    storages = _Storages()
    value = unpickling.load(io.BytesIO(contents("data.pkl")), storages.rules, archive.source.size)
    value, members = value if name is None else {name: value}, []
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
    pickles = (unpickling.load(cursor, storages.rules, source.size) for _ in range(4))
    _version, _system, value, keys = pickles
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

    def _add(self, identity: Any) -> Any:
        if type(identity) is tuple and identity[:1] == ("module",):
            return identity[1]  # The legacy form saves a module's class with its source code.
        storage = storage_of(identity)
        self.first.setdefault(storage.key, storage)
        if self.sizes.setdefault(storage.key, storage.nbytes) != storage.nbytes:
            raise ValueError("a storage has two sizes")
        return storage


class _Inline(Source):
    """The bytes of a NumPy array, which came with the pickle."""

    def __init__(self, name: str, data: bytes | bytearray) -> None:
        self.name, self.size, self._data = name, len(data), data

    def read_into(self, buffers: list[memoryview], position: int) -> None:
        for buffer in buffers:
            buffer[:] = memoryview(self._data)[position : position + len(buffer)]
            position += len(buffer)


def _header(
    file: Source,
    value: Any,
    storages: _Storages,
    places: dict[str, tuple[Source, int]],
    fixes: tuple[Fix, ...],
) -> Header:
    entries: dict[str, Entry] = {}
    inline: dict[int, _Inline] = {}
    found = torch_tree.Walk(value, file.stem, file.size)
    for name, tensor in found.tensors.items():
        with about_tensor(name):
            if not is_text(name):
                raise FileFormatError("has a name that is not valid Unicode.")
            if (storage := tensor.storage) is None:
                entries[name] = _unreadable(tensor, file)
            elif isinstance(storage, StoredStorage):
                entries[name] = _entry(tensor, *places[storage.key], storage.nbytes, fixes)
            else:
                source = inline.setdefault(id(storage), _Inline(file.name, storage))
                swaps = (swap_bytes,) if tensor.is_big_endian else ()
                entries[name] = _entry(tensor, source, 0, source.size, swaps)
    stored = sum(storages.sizes.values()) + sum(source.size for source in inline.values())
    stored = max(stored, file.size)  # Equal arrays were stored apart, and are now one.
    claimed = sum(entry.nbytes for entry in entries.values() if entry.encoding is None)
    if claimed > _MOST_REPEATS * stored + _FREE_BYTES:
        raise FileFormatError(
            f"its views would take {claimed} bytes, more than {_MOST_REPEATS} times the {stored} "
            "that it stores. Load it with torch, which keeps them as views."
        )
    tree, values = found.tree, dict(found.values)
    return Header("torch", entries, lambda: nesting.filled(values, {}), tree=lambda: tree)


def _unreadable(tensor: StoredTensor, file: Source) -> Entry:
    """Describe a tensor that we cannot hold. Its size is that of a dense one."""
    shape, name = checked_shape(tensor.shape), str(tensor.encoding)
    problem = _ADVICE.get(name, f"is stored as {name}, which only torch can read.")
    nbytes = math.prod(shape) * itemsize_of(tensor.dtype)
    return Entry(file, 0, nbytes, None, shape, Encoding(name, problem=problem))


def _entry(
    tensor: StoredTensor, source: Source, base: int, size: int, fixes: tuple[Fix, ...]
) -> Entry:
    shape, offset, strides = checked_shape(tensor.shape), tensor.offset, tensor.strides
    if not (are_sizes(strides, len(shape)) and len(strides) == len(shape)):
        raise FileFormatError(f"has strides that do not suit its shape {shape}.")
    if not are_sizes([offset], 1):
        raise FileFormatError("has an offset that is not a count.")
    dtype, encoding, itemsize = None, None, itemsize_of(tensor.dtype)
    if tensor.dtype not in dtypes.NAMES:
        encoding = Encoding(tensor.dtype, problem=f"has the unsupported dtype {tensor.dtype}.")
    else:
        dtype = dtypes.resolve(tensor.dtype)
    count, strides = math.prod(shape), tuple(strides)
    end = (offset + layout.extent(shape, strides)[1]) * itemsize
    if count and end > size:
        raise FileFormatError(f"runs past its storage: it needs {end} bytes of {size}.")
    flags = {} if tensor.flags is None else tensor.flags
    if type(flags) is not dict or not flags.keys() <= _FLAGS.keys():
        raise FileFormatError("has flags other than conj and neg.")
    fixes += tuple(_FLAGS[flag] for flag, is_set in flags.items() if is_set)
    if tensor.dtype == "bool" and any(flags.values()):
        raise FileFormatError("is a negated or conjugated bool.")
    start = base + offset * itemsize
    return Entry(source, start, count * itemsize, dtype, shape, encoding, strides, fixes)
