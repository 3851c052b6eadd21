"""The safetensors header: a length in 8 bytes, then JSON that places each tensor in the body.

The entries that `parse` returns tile the body exactly, so nothing that a file claims can make a
load allocate for bytes that the file does not have.
"""

from __future__ import annotations

import json
import math
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from storage_core._base import dtypes
from storage_core._base.dtypes import DType
from storage_core._base.layout import MAX_AXES, Axes
from storage_core._io.sniff import SAMPLE_BYTES, refuse_other_formats
from storage_core._io.text import MOST_JSON_BYTES, is_text, parse_members, quoted
from storage_core.errors import FileFormatError, InvalidArgumentError

METADATA = "__metadata__"
CODES = {
    "bool": "BOOL",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "complex64": "C64",
}
_NAMES = {code: name for name, code in CODES.items()}
_PREFIX_BYTES = 8
# An empty tensor's other axes must stay indexable as the widest dtype that it may be converted to.
_MOST_ELEMENTS = sys.maxsize // 16
_TRUNCATED = "the file is truncated: it has {} bytes and needs {}. Download or copy it again."


class Entry(NamedTuple):
    """One tensor of a file, whose bytes begin at `start`."""

    name: str
    dtype: DType
    shape: Axes
    start: int
    nbytes: int


def parse(read: Callable[[int, int], bytes], size: int) -> dict[str, Entry]:
    """Check a file of `size` bytes, given `read(position, most)`, and return its tensors."""
    length = _header_length(read(0, SAMPLE_BYTES), size)
    text = read(_PREFIX_BYTES, length).rstrip(b"\0 \t\r\n")
    body = _PREFIX_BYTES + length
    entries = {}
    for name, description in parse_members(text, "header", METADATA):
        if name == METADATA:
            if description is not None and not is_metadata(description):
                raise FileFormatError(
                    f"{METADATA} must map strings to strings, not {quoted(description)}."
                )
            continue
        try:
            entries[name] = _entry(name, description, body)
        except FileFormatError as error:
            raise FileFormatError(f"tensor {quoted(name)} {error}") from None
    _check_tiling(entries.values(), body, size)
    return entries


def encode(entries: Iterable[Entry], metadata: Mapping[str, str] | None) -> bytes:
    """Return all that precedes the body, for entries whose starts count from the body."""
    fields: dict[str, object] = {} if metadata is None else {METADATA: dict(metadata)}
    for name, dtype, shape, start, nbytes in entries:
        code = CODES[dtypes.name_of(dtype)]
        fields[name] = {"dtype": code, "shape": shape, "data_offsets": (start, start + nbytes)}
    text = json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MOST_JSON_BYTES:
        raise InvalidArgumentError(
            f"The names and metadata take {len(text)} bytes, and a header holds at most 100 MB."
        )
    return len(text).to_bytes(_PREFIX_BYTES, "little") + text


def is_metadata(value: object) -> bool:
    return isinstance(value, Mapping) and all(map(is_text, (*value, *value.values())))


def _header_length(sample: bytes, size: int) -> int:
    length = int.from_bytes(sample[:_PREFIX_BYTES], "little")
    opening = sample[_PREFIX_BYTES:].lstrip()[:1]
    if opening != b"{":
        refuse_other_formats(sample)
    if not size:
        raise FileFormatError("the file is empty, as if truncated. Download or copy it again.")
    if size < _PREFIX_BYTES:
        raise FileFormatError(_TRUNCATED.format(size, f"at least {_PREFIX_BYTES + 2}"))
    if length > MOST_JSON_BYTES:
        if re.fullmatch(rb"[ -~\s]+", sample[:_PREFIX_BYTES]):
            start = quoted(sample[:80].decode(errors="replace"))
            raise FileFormatError(f"this is text, with no safetensors header. It starts {start}.")
        raise FileFormatError(
            f"the header is too large: it claims {length} bytes, and the limit is 100 MB. "
            "The file is damaged, or is not safetensors."
        )
    if _PREFIX_BYTES + length > size:
        raise FileFormatError(_TRUNCATED.format(size, f"{_PREFIX_BYTES + length} for its header"))
    if opening not in b"{[":
        raise FileFormatError(
            "the header is not a JSON object. The file is damaged, or is not safetensors."
        )
    return length


def _entry(name: str, description: Any, body: int) -> Entry:
    if not is_text(name):
        raise FileFormatError("has a name that is not valid Unicode.")
    try:
        code, shape, offsets = (description[key] for key in ("dtype", "shape", "data_offsets"))
    except (KeyError, TypeError):
        raise FileFormatError(
            f"needs a dtype, a shape and data_offsets, but has {quoted(description)}."
        ) from None
    if not isinstance(code, str) or code not in _NAMES:
        raise FileFormatError(
            f"has the unsupported dtype {quoted(code)}. The supported are {', '.join(_NAMES)}."
        )
    if not _are_sizes(shape, MAX_AXES):
        raise FileFormatError(
            f"has the shape {quoted(shape)}, which is not a list of up to {MAX_AXES} lengths."
        )
    if not (_are_sizes(offsets, 2) and len(offsets) == 2 and offsets[0] <= offsets[1]):
        raise FileFormatError(
            f"has the data_offsets {quoted(offsets)}, which are out of range or not [begin, end]."
        )
    if math.prod(filter(None, shape)) > _MOST_ELEMENTS:
        raise FileFormatError(f"has the shape {quoted(shape)}, whose size is too large to index.")
    dtype = dtypes.resolve(_NAMES[code])
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes != offsets[1] - offsets[0]:
        raise FileFormatError(
            f"has a size that disagrees with its shape: {code} {quoted(shape)} takes {nbytes} "
            f"bytes, and the data_offsets {offsets} hold {offsets[1] - offsets[0]}."
        )
    return Entry(name, dtype, tuple(shape), body + offsets[0], nbytes)


def _are_sizes(value: object, most: int) -> bool:
    return (
        isinstance(value, list)
        and len(value) <= most
        and all(type(size) is int and 0 <= size < 2**64 for size in value)
    )


def _check_tiling(entries: Iterable[Entry], body: int, size: int) -> None:
    ordered = sorted(entries, key=lambda entry: entry.start)
    reached, previous = body, ""
    for name, _, _, start, nbytes in ordered:
        if start + nbytes > size:
            needed = max(entry.start + entry.nbytes for entry in ordered)
            raise FileFormatError(
                f"tensor {quoted(name)} has offsets out of range: it ends past the end of the "
                f"file. Unless the header is wrong, {_TRUNCATED.format(size, needed)}"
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
