"""The safetensors header: a length in 8 bytes, then JSON that places each tensor in the body.

The entries that `parse` returns tile the body exactly, so nothing that a file claims can make a
load allocate for bytes that the file does not have.
"""

from __future__ import annotations

import functools
import json
import marshal
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from storage_core._base import cython, dtypes
from storage_core._base.dtypes import DType
from storage_core._base.layout import Axes
from storage_core._checkpoint.formats.entries import (
    FP4,
    Encoding,
    Entry,
    Header,
    about_tensor,
    are_sizes,
    checked_shape,
)
from storage_core._checkpoint.formats.sniff import refuse_other_formats
from storage_core._checkpoint.sources.base import Source
from storage_core._checkpoint.sources.cursor import truncated
from storage_core._checkpoint.sources.local import LocalFile
from storage_core._checkpoint.text import MOST_JSON_BYTES, is_text, parse_members, quoted
from storage_core.errors import FileFormatError, InvalidArgumentError

METADATA = "__metadata__"
# Metadata of our own: the record of a tree, and a mark that the caller gave no "format".
_TREE, _ADDED = "storage_core.tree", "storage_core.added"
CODES = {
    "bool": "BOOL",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e8m0fnu": "F8_E8M0",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "complex64": "C64",
}
_NAMES = {code: name for name, code in CODES.items()}
_ENCODINGS = {
    "F4": FP4,
    "F6_E2M3": Encoding("F6_E2M3", 4, 3),
    "F6_E3M2": Encoding("F6_E3M2", 4, 3),
}
_PREFIX_BYTES = 8
_MOST_KINDS = 1024
_new = tuple.__new__  # Twice as fast as calling a NamedTuple.


def is_likely(sample: bytes) -> bool:
    """Say whether a file that starts with `sample` has a length, and then a JSON object."""
    length = int.from_bytes(sample[:_PREFIX_BYTES], "little")
    return length <= MOST_JSON_BYTES and sample[_PREFIX_BYTES:].lstrip().startswith(b"{")


def parse(source: Source, sample: bytes) -> Header:
    length = _header_length(sample, source.size)
    text = source.read(_PREFIX_BYTES, length).rstrip(b"\0 \t\r\n")
    body = _PREFIX_BYTES + length
    entries: dict[str, Entry] = {}
    # A model's tensors have few kinds, and each is checked once. `marshal` makes a key that tells
    # 1 from 1.0 and true, several times as fast as `repr`.
    kinds: dict[tuple[object, bytes], tuple[Any, ...]] = {}
    # A local file refers to no entry, so none is in a cycle, and the collector can leave them out.
    is_acyclic = type(source) is LocalFile
    for members in parse_members(text, "header", METADATA):
        metadata = members.pop(METADATA, None)
        if metadata is not None and not is_metadata(metadata):
            raise FileFormatError(
                f"{METADATA} must map strings to strings, not {quoted(metadata)}."
            )
        for name, description in members.items():
            try:
                begin, end = description["data_offsets"]
                kind = kinds[description["dtype"], marshal.dumps(description["shape"], 2)]
                is_sound = type(begin) is type(end) is int and 0 <= begin == end - kind[0]
            except (KeyError, TypeError, ValueError):
                is_sound = False
            if is_sound and name.isascii():
                entries[name] = entry = _new(Entry, (source, body + begin, *kind))
                if cython.compiled and is_acyclic:
                    _untrack(entry)  # type: ignore[name-defined]  # noqa: F821 (from the `.pxd` file)
                continue
            with about_tensor(name):
                entries[name] = entry = _entry(source, name, description, body)
            kinds[description["dtype"], marshal.dumps(description["shape"], 2)] = entry[2:]
        if len(kinds) > _MOST_KINDS:
            kinds.clear()
        del members, metadata
    _check_tiling(entries, body, source.size)
    callers = functools.partial(_callers_metadata, text)
    return Header("safetensors", entries, callers, record=lambda: _metadata(text).get(_TREE))


def encode(
    tensors: Iterable[tuple[str, DType, Axes, int]], metadata: Mapping[str, str] | None
) -> bytes:
    """Return all that precedes the body, given each name, dtype, shape and start in the body."""
    fields: dict[str, object] = {} if metadata is None else {METADATA: dict(metadata)}
    for name, dtype, shape, start in tensors:
        code, end = CODES[dtypes.name_of(dtype)], start + math.prod(shape) * dtype.itemsize
        fields[name] = {"dtype": code, "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MOST_JSON_BYTES:
        raise InvalidArgumentError(
            f"The names and metadata take {len(text)} bytes, and a header holds at most 100 MB."
        )
    return len(text).to_bytes(_PREFIX_BYTES, "little") + text


def with_record(
    metadata: Mapping[str, str] | None, record: str | None, *, in_folder: bool
) -> dict[str, str] | None:
    """Check the caller's metadata, and add ours."""
    if metadata is not None and not is_metadata(metadata):
        raise InvalidArgumentError(f"metadata must map strings to strings, not {quoted(metadata)}.")
    fields = dict(metadata or {})
    if reserved := fields.keys() & {_TREE, _ADDED}:
        raise InvalidArgumentError(f"The metadata key {min(reserved)} is reserved. Leave it out.")
    # Before version 5, transformers refuses a file that has metadata but no "format".
    if "format" not in fields and (record is not None or in_folder):
        fields |= {"format": "pt", _ADDED: "format"}
    if record is not None:
        fields[_TREE] = record
    return None if metadata is None and not fields else fields


def is_metadata(value: object) -> bool:
    return isinstance(value, Mapping) and all(map(is_text, (*value, *value.values())))


def _callers_metadata(text: bytes) -> dict[str, Any]:
    metadata = _metadata(text)
    metadata.pop(_TREE, None)
    if metadata.pop(_ADDED, None) == "format":
        metadata.pop("format", None)
    return metadata


def _metadata(text: bytes) -> dict[str, Any]:
    metadata: dict[str, Any] = {}
    for members in parse_members(text, "header", METADATA):
        more = members.get(METADATA) or {}
        if twice := metadata.keys() & more.keys():
            raise FileFormatError(f"The metadata has the key {quoted(min(twice))} twice.")
        metadata |= more
    return metadata


def _header_length(sample: bytes, size: int) -> int:
    length = int.from_bytes(sample[:_PREFIX_BYTES], "little")
    opening = sample[_PREFIX_BYTES:].lstrip()[:1]
    if not is_likely(sample):
        refuse_other_formats(sample)
    if not size:
        raise FileFormatError("the file is empty, as if truncated. Download or copy it again.")
    if size < _PREFIX_BYTES:
        raise FileFormatError(truncated(size, f"at least {_PREFIX_BYTES + 2}"))
    if length > MOST_JSON_BYTES:
        if re.fullmatch(rb"[ -~\s]+", sample[:_PREFIX_BYTES]):
            start = quoted(sample[:80].decode(errors="replace"))
            raise FileFormatError(f"this is text, with no safetensors header. It starts {start}.")
        raise FileFormatError(
            f"the header is too large: it claims {length} bytes, and the limit is 100 MB. "
            "The file is damaged, or is not safetensors."
        )
    if _PREFIX_BYTES + length > size:
        raise FileFormatError(truncated(size, f"{_PREFIX_BYTES + length} for its header"))
    if opening not in b"{[":
        raise FileFormatError(
            "the header is not a JSON object. The file is damaged, or is not safetensors."
        )
    return length


def _entry(source: Source, name: str, description: Any, body: int) -> Entry:
    if not is_text(name):
        raise FileFormatError("has a name that is not valid Unicode.")
    try:
        code, shape, offsets = (description[key] for key in ("dtype", "shape", "data_offsets"))
    except (KeyError, TypeError):
        raise FileFormatError(
            f"needs a dtype, a shape and data_offsets, but has {quoted(description)}."
        ) from None
    if not isinstance(code, str):
        raise FileFormatError(f"has the unsupported dtype {quoted(code)}, which is no name.")
    lengths = checked_shape(shape)
    if not (are_sizes(offsets, 2) and len(offsets) == 2 and offsets[0] <= offsets[1]):
        raise FileFormatError(
            f"has the data_offsets {quoted(offsets)}, which are out of range or not [begin, end]."
        )
    start, nbytes = body + offsets[0], offsets[1] - offsets[0]
    dtype, encoding = None, _ENCODINGS.get(code)
    if code in _NAMES:
        dtype = dtypes.resolve(_NAMES[code])
        bits = math.prod(lengths) * dtype.itemsize * 8
    elif encoding is not None:
        bits = math.prod(lengths) * (encoding.nbytes * 8 // encoding.elements)
    else:
        problem = f"has the unsupported dtype {quoted(code)}."
        return Entry(source, start, nbytes, None, lengths, Encoding(code, problem=problem))
    if bits != nbytes * 8:
        raise FileFormatError(
            f"has a size that disagrees with its shape: {code} {quoted(shape)} takes "
            f"{bits / 8 if bits % 8 else bits // 8} bytes, and the data_offsets {offsets} "
            f"hold {nbytes}."
        )
    return Entry(source, start, nbytes, dtype, lengths, encoding)


def _check_tiling(entries: dict[str, Entry], body: int, size: int) -> None:
    ends = [body, *[entry.start + entry.nbytes for entry in entries.values()]]
    if ends == [*[entry.start for entry in entries.values()], size]:
        return  # As usual, they are listed in the order of their bytes.
    ordered = sorted([(entry.start, entry.nbytes, name) for name, entry in entries.items()])
    reached, previous = body, ""
    for start, nbytes, name in ordered:
        if start + nbytes > size:
            needed = max(entry.start + entry.nbytes for entry in entries.values())
            raise FileFormatError(
                f"tensor {quoted(name)} has offsets out of range: it ends past the end of the "
                f"file. Unless the header is wrong, {truncated(size, needed)}"
            )
        if not nbytes:
            continue
        if start < reached:
            raise FileFormatError(
                f"the offsets of tensors {quoted(previous)} and {quoted(name)} overlap."
            )
        if start > reached:
            raise FileFormatError(
                f"the offsets leave a gap of {start - reached} bytes before tensor {quoted(name)}."
            )
        reached, previous = start + nbytes, name
    if reached < size:
        raise FileFormatError(
            f"{size - reached} trailing bytes belong to no tensor. The file is damaged, as by a "
            "download that was resumed wrongly."
        )
