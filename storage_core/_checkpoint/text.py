"""Text from files that nobody has vouched for: parsed within bounds, and safe to print.

Three bytes of JSON can become seventy of Python objects. So a scan counts the values before any is
built, and a long header is parsed in parts, each of which is checked before the next.
"""

from __future__ import annotations

import json
import re
import reprlib
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from storage_core.errors import FileFormatError

MOST_JSON_BYTES = 100_000_000
_DEEPEST = 32
# So many values may be parsed at once, or one for each `_BYTES_PER_VALUE` if that is more.
# An index of a real model spends more than that on each tensor.
_MOST_VALUES = 500_000
_BYTES_PER_VALUE = 64
_SCAN_BYTES = 1 << 18
# The values of a part this short are mostly gone before the cycle collector looks at them.
_PART_MEMBERS, _PARTS_PER_SCAN = 96, 64

_IS_MARK = bytes(byte in b'"[]{},:' for byte in range(256))
_STEPS = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)
_OBJECT = re.compile(rb"(\xef\xbb\xbf)?\s*\{")

_brief = reprlib.Repr()
_brief.maxstring, _brief.maxlevel, _brief.maxlist = 200, 2, 8


def quoted(value: object) -> str:
    """Return a `repr` that is short, however large the value."""
    return _brief.repr(value)


def printable(text: object) -> str:
    """Escape whatever a terminal would obey instead of showing."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def is_text(value: object) -> bool:
    """Say whether `value` is a string that UTF-8 can hold, which a lone surrogate is not."""
    return isinstance(value, str) and (value.isascii() or not re.search("[\ud800-\udfff]", value))


class _Part(NamedTuple):
    """Whole members of the outermost object, about how many values they hold, and how many keys."""

    start: int
    end: int
    values: int
    keys: int


def parse_object(raw: bytes, what: str) -> dict[str, Any]:
    """Parse the JSON object that a file holds as its `what`, all at once."""
    _, _, values, keys = map(sum, zip(*_split(raw, what), strict=True))
    return _parse(raw, _Part(0, len(raw), values, keys), what)


def parse_members(raw: bytes, what: str, divisible: str) -> Iterator[dict[str, Any]]:
    """Yield a JSON object in parts, so that only one of them need be in memory at a time.

    If the object under the key `divisible` is very large, it comes as several smaller ones.
    """
    opening = re.compile(rb'\s*(?:\A\{\s*)?"%b"\s*:\s*(?=\{)' % divisible.encode())
    seen: set[str] = set()
    for part in _split(raw, what):
        large = opening.match(raw, part.start) if part.values > _MOST_VALUES else None
        members = {divisible: None} if large else _parse(raw, part, what)
        if not seen.isdisjoint(members):
            raise _duplicate(min(seen.intersection(members)))
        seen.update(members)
        if large:
            inner = raw[large.end() : part.end].removesuffix(b"}" if part.end == len(raw) else b"")
            yield from ({divisible: _parse(inner, piece, what)} for piece in _split(inner, what))
        else:
            yield members
        del members


def _split(raw: bytes, what: str) -> list[_Part]:
    """Cut an object at commas between its members. A member longer than a scan is a part alone."""
    plain = raw.replace(b"\\\\", b"..").replace(b'\\"', b"..") if b"\\" in raw else raw
    may_cut = len(raw) > _SCAN_BYTES and bool(_OBJECT.match(raw))
    parts = []
    start = depth = values = keys = 0
    ends_inside = False
    for offset in range(0, len(plain), _SCAN_BYTES):
        chunk = plain[offset : offset + _SCAN_BYTES]
        places = np.flatnonzero(np.frombuffer(chunk.translate(_IS_MARK), bool))
        if not places.size:
            continue
        marks = np.frombuffer(chunk, np.uint8)[places]
        is_inside = np.logical_xor.accumulate(marks == ord('"')) ^ ends_inside
        marks *= ~is_inside  # What is in a string counts for nothing.
        steps, commas, colons = _STEPS.take(marks), marks == ord(","), marks == ord(":")
        depths, opens = depth + np.cumsum(steps, dtype=np.int32), commas | (steps > 0)
        # The JSON parser recurses, and overflows the C stack under a raised recursion limit.
        if depths.max() > _DEEPEST:
            raise FileFormatError(f"the {what} is nested more than {_DEEPEST} levels deep.")
        cuts, done = np.flatnonzero(commas & (depths == 1) & may_cut), 0
        step = max(_PART_MEMBERS, len(cuts) // _PARTS_PER_SCAN)
        for cut in (*sorted({*cuts[::step], *cuts[-1:]}), len(marks)):
            values += int(np.count_nonzero(opens[done : cut + 1]))
            keys, done = keys + int(np.count_nonzero(colons[done : cut + 1])), cut + 1
            if cut < len(marks):
                parts.append(_Part(start, end := offset + int(places[cut]), values, keys))
                start, values, keys = end + 1, 0, 0
        ends_inside, depth = is_inside[-1], int(depths[-1])
    return [*parts, _Part(start, len(raw), values, keys)]


def _parse(raw: bytes, part: _Part, what: str) -> dict[str, Any]:
    start, end, values, keys = part
    if values > (most := max(_MOST_VALUES, len(raw) // _BYTES_PER_VALUE)):
        raise FileFormatError(
            f"the {what} has too many JSON values in one place: {values}, above {most}. "
            "The file is damaged, or is not safetensors."
        )
    before, after = b"{" if start else b"", b"}" if end < len(raw) else b""
    try:
        text = b"".join((before, memoryview(raw)[start:end], after)).decode("utf-8-sig")
        value = json.loads(text)
        # Looking for a repeated key doubles the time, so do it only if a key may have been lost.
        if isinstance(value, dict) and _keys_in_two_levels(value) != keys:
            del value
            value = json.loads(text, object_pairs_hook=_without_repeats)
    except FileFormatError:
        raise
    except ValueError as error:
        where = f", counting from byte {start - 1}" if start else ""
        raise FileFormatError(f"the {what} is not valid JSON in UTF-8: {error}{where}.") from None
    if not isinstance(value, dict):
        raise FileFormatError(f"the {what} is {quoted(value)}, not a JSON object.")
    if not value and (before or after):
        raise FileFormatError(f"the {what} is not valid JSON: it has a stray comma.")
    return value


def _keys_in_two_levels(value: dict[str, Any]) -> int:
    return len(value) + sum([len(inner) for inner in value.values() if type(inner) is dict])


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise _duplicate(key)
    return result


def _duplicate(key: str) -> FileFormatError:
    return FileFormatError(f"the key {quoted(key)} is a duplicate: it may appear only once.")
