"""Whole numbers and byte counts, as users write and read them."""

from __future__ import annotations

import operator
import re
from typing import Any

from storage_core.errors import InvalidArgumentError

MIB = 1 << 20
ALIGNMENT = 64

_PREFIXES = "kmgtp"
_AMOUNT = re.compile(r"([0-9]{1,30})(?:\.([0-9]{1,30}))? *(?:([kmgtp])(i?)b|b?)")


def as_integer(value: Any, what: str) -> int:
    """Return `value` as a Python integer, on which no later arithmetic can overflow."""
    if not isinstance(value, bool):
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise InvalidArgumentError(f"{what} must be an integer, not {value!r}.")


def as_size(value: Any, what: str) -> int:
    size = as_integer(value, what)
    if size < 0:
        raise InvalidArgumentError(f"{what} must be 0 or more, not {size}.")
    return size


def aligned(nbytes: int) -> int:
    """Round up to where the next piece of a shared block may start."""
    return nbytes + -nbytes % ALIGNMENT


def parse_bytes(amount: int | str, what: str) -> int:
    """Read an integer, or a string such as "2GiB" or "500 MB"."""
    if not isinstance(amount, str):
        return as_size(amount, what)
    match = _AMOUNT.fullmatch(amount.strip().lower())
    if match is None:
        raise InvalidArgumentError(
            f'{what} must be a number of bytes, such as 4096, "2GiB" or "500 MB", not {amount!r}.'
        )
    whole, fraction, prefix, binary = match.groups("")
    unit: int = (1024 if binary else 1000) ** (_PREFIXES.index(prefix) + 1 if prefix else 0)
    scale: int = 10 ** len(fraction)
    return int(whole + fraction) * unit // scale


def format_bytes(nbytes: int) -> str:
    """Write a byte count in the largest binary unit that it fills, such as "1.5 GiB"."""
    if nbytes >= 1 << 70:
        return f"about 2**{nbytes.bit_length() - 1} B"
    power = max(nbytes.bit_length() - 1, 0) // 10
    unit = ("B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")[power]
    return f"{nbytes / 1024**power:.4g} {unit}"
