"""GGUF, versions 2 and 3: typed metadata, a table of tensors, and then their aligned data."""

from __future__ import annotations

import functools
import math
import struct
from typing import Any

import numpy as np

from storage_core._base import dtypes
from storage_core._base.dtypes import NDArray
from storage_core._base.layout import MAX_AXES, Axes
from storage_core._checkpoint.formats.entries import (
    Decoder,
    Encoding,
    Entry,
    Header,
    about_tensor,
    checked_shape,
)
from storage_core._checkpoint.sources.base import Source, import_extra
from storage_core._checkpoint.sources.cursor import Cursor, truncated
from storage_core._checkpoint.text import is_text, quoted
from storage_core.errors import FileFormatError, UnsupportedDTypeError

MAGIC = b"GGUF"

# The largest vocabularies take about 1.3 million values, and no model has 10,000 tensors.
_MOST_TENSORS = _MOST_KEYS = 2**17
_MOST_VALUES = 2**22
_DEEPEST = 8

_STRING, _ARRAY = 8, 9
_SCALARS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_LENGTH = struct.Struct("<Q")

_DTYPES = {
    0: "float32",
    1: "float16",
    24: "int8",
    25: "int16",
    26: "int32",
    27: "int64",
    28: "float64",
    30: "bfloat16",
}
# Each quantized type's name, and the elements and bytes of its block.
_BLOCKS = {
    2: ("Q4_0", 32, 18),
    3: ("Q4_1", 32, 20),
    6: ("Q5_0", 32, 22),
    7: ("Q5_1", 32, 24),
    8: ("Q8_0", 32, 34),
    9: ("Q8_1", 32, 36),
    10: ("Q2_K", 256, 84),
    11: ("Q3_K", 256, 110),
    12: ("Q4_K", 256, 144),
    13: ("Q5_K", 256, 176),
    14: ("Q6_K", 256, 210),
    15: ("Q8_K", 256, 292),
    16: ("IQ2_XXS", 256, 66),
    17: ("IQ2_XS", 256, 74),
    18: ("IQ3_XXS", 256, 98),
    19: ("IQ1_S", 256, 50),
    20: ("IQ4_NL", 32, 18),
    21: ("IQ3_S", 256, 110),
    22: ("IQ2_S", 256, 82),
    23: ("IQ4_XS", 256, 136),
    29: ("IQ1_M", 256, 56),
    34: ("TQ1_0", 256, 54),
    35: ("TQ2_0", 256, 66),
    39: ("MXFP4", 32, 17),
    40: ("NVFP4", 64, 36),
    41: ("Q1_0", 128, 18),
    42: ("Q2_0", 64, 18),
}


def parse(source: Source) -> Header:
    reader = _Reader(source)
    _, version = reader.unpack("4sI")
    if version in (2 << 24, 3 << 24):
        raise FileFormatError(
            "this GGUF file is big-endian. Convert it with the gguf package's gguf-convert-endian."
        )
    if version not in (2, 3):
        raise FileFormatError(f"this is GGUF version {version}, and we read versions 2 and 3.")
    tensors, keys = reader.unpack("QQ")
    if tensors > _MOST_TENSORS or keys > _MOST_KEYS:
        raise FileFormatError(
            f"the header claims {tensors} tensors and {keys} keys, and the limit of each is "
            f"{_MOST_TENSORS}. The file is damaged."
        )
    metadata: dict[str, Any] = {}
    for _ in range(keys):
        key = reader.new_name(metadata, "key")
        metadata[key] = reader.values(reader.unpack("I")[0], 1, 0)[0]
    table: dict[str, tuple[Axes, int, int]] = {}
    for _ in range(tensors):
        name = reader.new_name(table, "tensor name")
        if (axes := reader.unpack("I")[0]) > MAX_AXES:
            raise FileFormatError(f"tensor {quoted(name)} has {axes} axes, above {MAX_AXES}.")
        reader.count(axes)
        *lengths, kind, offset = reader.unpack(f"{axes}QIQ")
        table[name] = tuple(reversed(lengths)), kind, offset
    alignment = _integer(metadata, "general.alignment", 32)
    if alignment.bit_count() != 1:
        raise FileFormatError(f"general.alignment is {alignment}, which is no power of two.")
    body = reader.position + -reader.position % alignment
    split = _integer(metadata, "split.no", 0), _integer(metadata, "split.count", 1) or 1
    return Header("gguf", _entries(source, table, body, alignment), metadata.copy, split)


class _Reader(Cursor):
    """Reads values, and counts them before it builds any."""

    _values = 0

    def unpack(self, codes: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{codes}", self.read(struct.calcsize(f"<{codes}")))

    def count(self, values: int) -> None:
        self._values += values
        if self._values > _MOST_VALUES:
            raise FileFormatError(
                f"the header has more than {_MOST_VALUES} values. The file is damaged."
            )

    def new_name(self, taken: dict[str, Any], what: str) -> str:
        [name] = self._strings(1)
        if name in taken or not is_text(name):
            raise FileFormatError(f"the {what} {quoted(name)} is a duplicate, or is not UTF-8.")
        return name

    def values(self, kind: int, count: int, depth: int) -> list[Any]:
        self.count(count)
        if kind in _SCALARS:
            return list(self.unpack(f"{count}{_SCALARS[kind]}"))
        if kind == _STRING:
            return self._strings(count)
        if kind != _ARRAY:
            raise FileFormatError(f"a metadata value has the unknown type {kind}.")
        if depth == _DEEPEST:
            raise FileFormatError(f"the metadata is nested more than {_DEEPEST} levels deep.")
        self.count(15 * count)  # An array takes as long to read as many other values.
        return [self.values(*self.unpack("IQ"), depth + 1) for _ in range(count)]  # type: ignore[call-arg]

    def _strings(self, count: int) -> list[str]:
        """A vocabulary is read here. Some hold bytes that are not UTF-8, which are kept."""
        data, end, length_at = self.data, self.position, _LENGTH.unpack_from
        have, strings = len(data), []
        for _ in range(count):
            start = end + 8
            if start > have:
                self.need(start)
            end = start + length_at(data, end)[0]
            if end > have:
                self.need(end)
                have = len(data)
            strings.append(data[start:end].decode("utf-8", "surrogateescape"))
        self.position = end
        return strings


def _integer(metadata: dict[str, Any], key: str, default: int) -> int:
    value = metadata.get(key, default)
    if type(value) is not int or value < 0:
        raise FileFormatError(f"{key} must be a count, not {quoted(value)}.")
    return value


def _entries(
    source: Source, table: dict[str, tuple[Axes, int, int]], body: int, alignment: int
) -> dict[str, Entry]:
    entries = {}
    limit, following = source.size, None  # Where the next tensor begins, and its name.
    for name in sorted(table, key=lambda name: table[name][2], reverse=True):
        shape, kind, offset = table[name]
        with about_tensor(name):
            if offset % alignment:
                raise FileFormatError(f"has the offset {offset}, not a multiple of {alignment}.")
            entry = _entry(source, checked_shape(shape), kind, body + offset, limit)
            end = entry.start + entry.nbytes
            if entry.nbytes and end > source.size:
                raise FileFormatError(f"ends out of range: {truncated(source.size, end)}")
            if entry.nbytes and end > limit:
                raise FileFormatError(f"overlaps tensor {quoted(following)}.")
        if entry.nbytes:
            limit, following = entry.start, name
        entries[name] = entry
    return {name: entries[name] for name in table}


def _entry(source: Source, shape: Axes, kind: int, start: int, limit: int) -> Entry:
    if kind in _DTYPES:
        dtype = dtypes.resolve(_DTYPES[kind])
        return Entry(source, start, math.prod(shape) * dtype.itemsize, dtype, shape)
    if kind not in _BLOCKS:  # ggml keeps adding types. This one's bytes end at the next tensor.
        problem = f"has the ggml type {kind}, which is unknown to this version of storage_core."
        unknown = Encoding(f"type {kind}", problem=problem)
        return Entry(source, start, max(limit - start, 0), None, shape, unknown)
    name, elements, nbytes = _BLOCKS[kind]
    if not shape or shape[-1] % elements:
        raise FileFormatError(
            f"has the shape {shape}, whose rows are not whole {name} blocks of {elements}."
        )
    encoding = Encoding(name, elements, nbytes, functools.partial(_decoder, kind))
    return Entry(source, start, math.prod(shape) // elements * nbytes, None, shape, encoding)


@functools.cache
def _decoder(kind: int) -> Decoder:
    name, _, nbytes = _BLOCKS[kind]
    package = import_extra("gguf", "gguf", f"Decoding {name}")

    def decode(blocks: NDArray) -> NDArray:
        with np.errstate(all="ignore"):
            values: NDArray = package.dequantize(blocks, package.GGMLQuantizationType(kind))
        return values

    try:
        decode(np.zeros(nbytes, np.uint8))
    except (NotImplementedError, ValueError) as error:
        raise UnsupportedDTypeError(
            f"The gguf package cannot decode {name}. Load that tensor without a dtype, as bytes."
        ) from error
    return decode
