"""Applies `names` and `slices`: which tensors are wanted, and which of their elements."""

from __future__ import annotations

import difflib
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from storage_core._base import layout
from storage_core._base.indexing import select
from storage_core._checkpoint.formats.entries import Encoding, Entry, moved
from storage_core._checkpoint.shards import Shards
from storage_core._checkpoint.text import printable, quoted
from storage_core._memory.view import BYTE
from storage_core.errors import InvalidArgumentError, StorageError

# Looking for a near miss takes a tenth of a millisecond for each name.
_MOST_CANDIDATES = 2000
# What torch.compile, DDP, FSDP and activation checkpointing put in a name, at any depth.
_WRAPPERS = re.compile(r"\.(?:(?:_orig_mod|module|_\w+_wrapped_module)\.)+")


def as_names(names: Iterable[str] | None) -> list[str] | None:
    if names is None:
        return None
    listed = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if not all(isinstance(name, str) for name in listed):
        raise InvalidArgumentError(f"names must be tensor names, not {quoted(names)}.")
    return list(dict.fromkeys(listed))


def as_mapping(value: Any, what: str) -> Mapping[str, Any]:
    if value is None:
        return {}
    if not isinstance(value, Mapping) or not all(isinstance(name, str) for name in value):
        raise InvalidArgumentError(
            f"{what} must be a dict whose keys are tensor names, not a {type(value).__name__} "
            "like this one."
        )
    return value


def no_such_tensor(shards: Shards, name: str) -> InvalidArgumentError:
    bare = _WRAPPERS.sub(".", f".{name}")
    others = {_WRAPPERS.sub(".", f".{other}"): other for other in shards.names()}
    related = [other for other in others if other.endswith(bare) or bare.endswith(other)]
    if related:
        nearest = others[min(related, key=lambda other: abs(len(other) - len(bare)))]
        advice = f"It has {quoted(nearest)}, which differs by a prefix. Use the file's names."
    else:
        candidates = list(itertools.islice(shards.names(), _MOST_CANDIDATES))
        close = difflib.get_close_matches(name, candidates, n=1)
        advice = f"Did you mean {quoted(close[0])}?" if close else "Checkpoint lists them all."
    return InvalidArgumentError(f"{printable(shards.name)} has no tensor {quoted(name)}. {advice}")


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Say which tensor an argument was wrong for."""
    try:
        yield
    except StorageError as error:
        error.args = (f"Tensor {quoted(name)} cannot be loaded: {error}",)
        raise


def sliced(entry: Entry, key: object) -> Entry:
    """Describe the elements that a basic index selects."""
    strides = entry.strides or layout.c_strides(entry.shape)
    offset, shape, strides = select(entry.shape, strides, key)
    count, encoding = math.prod(shape), entry.encoding
    if encoding is None:
        assert entry.dtype is not None
        skipped, nbytes = offset * entry.dtype.itemsize, count * entry.dtype.itemsize
    elif entry.scaling is not None:  # FP4 that is to be decoded can be cut anywhere.
        entry, skipped, nbytes = moved(entry, offset), 0, -(-count // 2)
    else:
        if shape[-1:] != entry.shape[-1:] or strides[-1:] != (1,):
            raise InvalidArgumentError(
                f"it is encoded as {encoding.name}, so a slice must keep its last axis whole."
            )
        is_packed = layout.simplify(shape, strides)[1] in ((), (1,))
        is_whole_bytes = is_packed and not (offset % encoding.elements or count % encoding.elements)
        if shape[-1] % encoding.elements and not is_whole_bytes:
            raise InvalidArgumentError(
                f"its {encoding.name} rows are not whole bytes, and this slice would cut a byte."
            )
        skipped, nbytes = _bytes(offset, encoding), _bytes(count, encoding)
    row = entry.shape[1:]
    return entry._replace(
        start=entry.start + skipped,
        nbytes=nbytes,
        shape=shape,
        strides=strides,
        skips_rows=shape[-len(row) :] == row,
    )


def as_bytes(entry: Entry) -> Entry:
    """Describe an encoded tensor as uint8, with its last axis in bytes, or else flat."""
    encoding = entry.encoding
    assert encoding is not None
    plain = Entry(entry.source, entry.start, entry.nbytes, BYTE, (entry.nbytes,))
    if not entry.shape or entry.shape[-1] % encoding.elements:
        return plain
    shape = (*entry.shape[:-1], _bytes(entry.shape[-1], encoding))
    strides = entry.strides and (*(_bytes(step, encoding) for step in entry.strides[:-1]), 1)
    return plain._replace(shape=shape, strides=strides, skips_rows=entry.skips_rows)


def _bytes(elements: int, encoding: Encoding) -> int:
    return elements // encoding.elements * encoding.nbytes
