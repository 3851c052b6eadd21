"""Text from files that nobody has vouched for: parsed within bounds, and safe to print."""

from __future__ import annotations

import json
import re
import reprlib
from collections import Counter
from itertools import accumulate
from typing import Any

from storage_core.errors import FileFormatError

MOST_JSON_BYTES = 100_000_000
_DEEPEST = 32

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_STEPS = dict(zip(b"[{]}", (1, 1, -1, -1), strict=True))
_STRING = re.compile(rb'"[^"]*"?')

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


def parse_object(raw: bytes, what: str) -> dict[str, Any]:
    """Parse the JSON object that a file holds as its `what`."""
    if _is_too_deep(raw):
        raise FileFormatError(f"the {what} is nested more than {_DEEPEST} levels deep.")
    try:
        value = json.loads(raw.decode("utf-8-sig"), object_pairs_hook=_without_repeats)
    except FileFormatError:
        raise
    except ValueError as error:
        raise FileFormatError(f"the {what} is not valid JSON in UTF-8: {error}.") from None
    if not isinstance(value, dict):
        raise FileFormatError(f"the {what} is {quoted(value)}, not a JSON object.")
    return value


def _is_too_deep(raw: bytes) -> bool:
    """The JSON parser recurses, and overflows the C stack under a raised recursion limit."""
    marks = raw.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    brackets = _STRING.sub(b"", marks.replace(b'""', b""))
    return _DEEPEST + 1 in accumulate(map(_STEPS.__getitem__, brackets))


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise FileFormatError(f"the key {quoted(key)} is a duplicate: it may appear only once.")
    return result
