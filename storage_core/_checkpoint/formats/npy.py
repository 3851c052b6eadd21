"""NumPy's `.npy`, which is one array, and `.npz`, a zip archive of them."""

from __future__ import annotations

import io
import math
import re
from contextlib import suppress
from typing import Any, NamedTuple

from numpy.lib import format as numpy_format

from storage_core._base import dtypes, layout
from storage_core._checkpoint.formats import zips
from storage_core._checkpoint.formats.checksums import Wrapper
from storage_core._checkpoint.formats.entries import (
    Encoding,
    Entry,
    Header,
    about_tensor,
    checked_shape,
    swap_bytes,
)
from storage_core._checkpoint.sources.base import Source
from storage_core._checkpoint.sources.cursor import truncated
from storage_core._checkpoint.text import printable, quoted
from storage_core.errors import FileFormatError, UnsupportedDTypeError

MAGIC = b"\x93NUMPY"

_MOST_HEADER_BYTES = 10_000  # NumPy's own limit.
_USUAL_HEADER_BYTES = 128
_MOST_RETRIES = 20
_SUFFIX = ".npy"
# What NumPy saves with a size in place of a name, by the code that it writes.
_NAMELESS = {
    b"V2": ("bfloat16",),
    b"V1": tuple(name for name in dtypes.NAMES if name.startswith("float8")),
    b"f1": ("float8_e5m2",),
}
_CODE = re.compile(rb"\{'descr': '[<|](\w+)'")


def parse(source: Source) -> Header:
    with about_tensor(source.stem):
        entry = _entry(source)
        if entry.encoding is not None and not entry.encoding.candidates:
            raise FileFormatError(entry.encoding.problem)
    return Header("numpy", {source.stem: entry})


def parse_archive(archive: zips.Archive) -> Header:
    # Folders that macOS has zipped hold a twin of each file under __MACOSX.
    members = [member for member in archive.members if not member.startswith("__MACOSX/")]

    def read(member: str) -> tuple[str, Entry] | None:
        source, start = archive.open(member)
        if start:
            source = Wrapper(source, start, archive.members[member].file_size)
        if not member.endswith(_SUFFIX) and source.read(0, len(MAGIC)) != MAGIC:
            return None
        with about_tensor(name := member.removesuffix(_SUFFIX)):
            return name, _entry(source)

    arrays = list(filter(None, zips.for_each(archive.source, members, read)))
    if archive.members and not arrays:
        raise FileFormatError(
            "this zip archive is neither torch's nor NumPy's. It holds "
            f"{quoted(list(archive.members))}. Unpack it first."
        )
    if len(entries := dict(arrays)) < len(arrays):
        raise FileFormatError(f"two arrays have one name, with and without {_SUFFIX}.")
    return Header("numpy", entries)


def _entry(source: Source) -> Entry:
    shape, is_fortran, stored, start, candidates = _read_header(source)
    shape, available = checked_shape(shape), source.size - start
    dtype = encoding = None
    try:
        dtype = dtypes.resolve(stored if stored.isnative else stored.newbyteorder())
    except UnsupportedDTypeError:
        encoding = Encoding(
            str(stored), problem=_problem(stored, candidates), candidates=candidates
        )
        if not candidates:
            return Entry(source, start, available, None, shape, encoding)
    nbytes = math.prod(shape) * stored.itemsize
    if nbytes > available:
        raise FileFormatError(f"ends out of range: {truncated(source.size, start + nbytes)}")
    if nbytes < available:
        raise FileFormatError(
            f"is followed by {available - nbytes} trailing bytes, past its stated size. "
            "The file is damaged, or holds several arrays: save those with numpy.savez."
        )
    strides = layout.c_strides(shape[::-1])[::-1] if is_fortran else None
    fixes = () if stored.isnative else (swap_bytes,)
    return Entry(source, start, nbytes, dtype, shape, encoding, strides, fixes)


class _Array(NamedTuple):
    """What a header says. The data begins at byte `start`."""

    shape: Any
    is_fortran: bool
    dtype: Any
    start: int
    candidates: tuple[str, ...]


def _read_header(source: Source) -> _Array:
    data = source.read(0, _USUAL_HEADER_BYTES)
    version = data[6:8]
    if not data.startswith(MAGIC) or version not in (b"\1\0", b"\2\0", b"\3\0"):
        raise FileFormatError("is truncated, or is not in version 1, 2 or 3 of NumPy's format.")
    is_first = version == b"\1\0"
    prefix = 10 if is_first else 12
    start = prefix + int.from_bytes(data[8:prefix], "little")
    if start > prefix + _MOST_HEADER_BYTES:
        raise FileFormatError(f"has a header of {start} bytes, above {_MOST_HEADER_BYTES}.")
    if start > source.size:
        raise FileFormatError(f"has half a header: {truncated(source.size, start)}")
    # A read that ends where the data begins lets the CRC of a zip's member be carried on.
    text = (data if start == len(data) else source.read(0, start))[8:start]
    # NumPy cannot read the code that it writes for float8_e5m2. Other float8 types get this one.
    header = text.replace(b"'<f1'", b"'|V1'")
    try:
        shape, is_fortran, dtype = _parse_header(header, is_first)
    except Exception as error:  # From Python's own parser, which has many ways to fail.
        raise FileFormatError(f"has a damaged header: {printable(error)[:200]}.") from None
    code = _CODE.match(text, prefix - 8)
    candidates = _NAMELESS.get(code[1], ()) if code else ()
    fitting = tuple(name for name in candidates if dtypes.resolve(name).itemsize == dtype.itemsize)
    return _Array(shape, is_fortran, dtype, start, fitting)


def _parse_header(header: bytes, is_first: bool) -> Any:
    # Version 3 differs from 2 only in the names of fields, which no dtype of ours has.
    read = numpy_format.read_array_header_1_0 if is_first else numpy_format.read_array_header_2_0
    # Early 3.11 releases can fail if two threads parse at once (CPython issue 106905).
    for _ in range(_MOST_RETRIES):
        with suppress(SystemError):
            return read(io.BytesIO(header))
    return read(io.BytesIO(header))


def _problem(dtype: Any, candidates: tuple[str, ...]) -> str:
    if dtype.hasobject:
        return "is an object array. Object arrays are pickles, which can run code, and are refused."
    if candidates:
        return (
            "has only a size for a dtype: NumPy saves bfloat16 and float8 without their names. "
            f"To load it, give it a target in `into` of its own dtype: {' or '.join(candidates)}."
        )
    return f"has the unsupported dtype {quoted(str(dtype))}."
