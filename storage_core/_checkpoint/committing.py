"""Changes a folder from one checkpoint to another in one step, and clears what dead writers left.

Each writer has a random *tag*, which is in the names of its shards, so no name is ever used twice
and nothing reads a shard until the index lists it. Its *claim* is a small file, made first.

A clearer removes a claim, then reads the index, then removes that writer's shards unless they are
listed. A committer writes the index and then looks for its claim. So at least one of them sees the
other, even on a store that has no locks: the shards stay, or the commit is undone and raises.
Since it may be undone, an index also names the shards that it replaces, and only its committer
removes those.
"""

from __future__ import annotations

import errno
import json
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from storage_core._checkpoint.choosing import INDEX, SINGLE, SUPERSEDED, TAGGED
from storage_core._checkpoint.stores.base import Store, Write
from storage_core._checkpoint.text import MOST_JSON_BYTES, parse_object, printable
from storage_core._checkpoint.writing import File, Sender
from storage_core.errors import FileFormatError, InvalidArgumentError

_CLAIM = re.compile(r"\.storage-core-([0-9a-f]{12})\.claim")
# What a writer of parts keeps until it has ended, for `clearing`.
MARK = re.compile(
    r"\.storage-core-(?P<tag>[0-9a-f]{12})"
    r"-(?P<began>\d+)-(?P<machine>\w+)-(?P<pid>\d{1,9})\.writing"
)
_REPLACES, _SHARDS_OF_A_WRITER = "replaces", re.compile(r"model-[0-9a-f]{12}-")
_OLD_FILE = re.compile(r"model(-.*-of-\d+)?\.safetensors")
_ANY_INDEX = re.compile(r"(?s).*\.index\b.*\.json")


def shard_name(tag: str, number: int, count: int) -> str:
    return f"model-{tag}-{number:05}-of-{count:05}.safetensors"


@contextmanager
def claiming(store: Store, note: bytes = b"") -> Iterator[str]:
    """Give a new tag. Its claim stays until `commit` or `clear`, and is locked in the block."""
    tag = os.urandom(6).hex()
    with ExitStack() as claimed:
        with store.holding():  # No clearer finds the claim before it is locked.
            with store.create(claim_of(tag), len(note)) as write:
                write(memoryview(note))
            claimed.enter_context(store.holding(claim_of(tag)))
        yield tag


def write_shards(store: Store, tag: str, files: list[File], send: Sender) -> None:
    """Write all of a writer's files, which `shard_name` names. A failure removes them."""
    try:
        like = max(filter(_OLD_FILE.fullmatch, store.names()), default=None)
        for number, file in enumerate(files, 1):
            with store.create(shard_name(tag, number, len(files)), file.size, like) as write:
                send(file, write)
    except BaseException:
        with suppress(OSError):
            remove_writers(store, {tag})
        raise


def commit(store: Store, index: Mapping[str, Any], tags: Collection[str]) -> bytes | None:
    """Make the shards of these writers the checkpoint, and remove the one that it replaces.

    A failure leaves the shards, since a request that has timed out may yet land.

    Returns:
        The index as it was written, with which `clear` may remove what it replaces.
    """
    with store.holding():
        old = own = store.read(INDEX)
        # An engine may run a task twice, and a commit may be tried again after a kill.
        if _encode(before := _content(old)) != _encode(index):
            replaced = sorted(set(_SHARDS_OF_A_WRITER.findall(json.dumps(before))))
            own = _switch(store, {**index, _REPLACES: replaced} if replaced else index, tags, old)
        for tag in tags:
            store.delete(claim_of(tag))
        _remove_replaced(store, old, own)
    return own


def _switch(
    store: Store, index: Mapping[str, Any], tags: Collection[str], old: bytes | None
) -> bytes:
    claims, names = set(map(claim_of, tags)), store.names()
    if not claims.issubset(names):
        raise _cleared(store)
    # While both are there, the single file is the checkpoint. So its removal is the commit.
    first = _encode({**index, SUPERSEDED: SINGLE} if SINGLE in names else index)
    if len(first) > MOST_JSON_BYTES or not _parse(first):
        raise InvalidArgumentError("The index would be too large to load. Save fewer tensors.")
    store.put(INDEX, first)
    if not claims.issubset(store.names()):
        if store.read(INDEX) == first:
            store.delete(INDEX) if old is None else store.put(INDEX, old)
        raise _cleared(store)
    if SINGLE in names:
        store.delete(SINGLE)
        if store.read(INDEX) == first:
            store.put(INDEX, _encode(index))
    return _encode(index)


@contextmanager
def committing_single(store: Store, size: int) -> Iterator[Write]:
    """Write a checkpoint of one file, and remove the one that it replaces."""
    with ExitStack() as locked:
        with store.replace(SINGLE, size) as write:
            yield write
            locked.enter_context(store.holding())
            if (old := store.read(INDEX)) is not None:
                marked = _encode({**_parse(old), SUPERSEDED: SINGLE})
                store.put(INDEX, marked)
        if old is not None and store.read(INDEX) == marked:
            store.delete(INDEX)
        _remove_replaced(store, old)


def clear(
    store: Store, spares: Callable[[str], bool] = lambda tag: False, own: bytes | None = None
) -> None:
    """Remove all that was never committed, but for the writers that are spared or known to live."""
    with store.holding():
        for name in (INDEX, SINGLE):
            store.abandon(name)
        tags = {tag for tag in _tags(store.names()) if not spares(tag)}
        remove_writers(store, {tag for tag in tags if not store.is_held(claim_of(tag))}, own)


def _remove_replaced(store: Store, old: bytes | None, own: bytes | None = None) -> None:
    names = store.names()
    listed = _listed(store, names, own)
    homes = _parse(old or b"{}").get("weight_map")
    shards = set(map(str, homes.values())) if isinstance(homes, dict) else set()
    for name in names:
        is_shard = name in shards and name.endswith(".safetensors") and name != SINGLE
        is_listed = name in listed or json.dumps(name) in listed
        if is_shard and not (is_listed or TAGGED.match(name)):
            store.delete(name)
    # A writer that still has its claim may be at work.
    remove_writers(store, {tag for tag in _tags(names) if claim_of(tag) not in names}, own)


def remove_writers(store: Store, tags: Collection[str], own: bytes | None = None) -> None:
    """Remove their files, unless listed. `own` is an index whose commit can no longer be undone."""
    if not tags:
        return
    names = store.names()
    for tag in tags:
        if claim_of(tag) in names:
            store.delete(claim_of(tag))
            store.abandon(f"model-{tag}-")
    listed = _listed(store, store.names(), own)
    unlisted = {tag for tag in tags if f"model-{tag}-" not in listed}
    for name in names:
        if (shard := TAGGED.match(name)) and shard[1] in unlisted:
            store.delete(name)
    for mark in filter(None, map(MARK.fullmatch, names)):
        if mark["tag"] in tags:
            store.delete(mark[0])


def _listed(store: Store, names: list[str], own: bytes | None) -> str:
    """Return the text of every index in the folder. What it mentions is never removed."""
    texts = [store.read(name) or b"" for name in {INDEX, *filter(_ANY_INDEX.fullmatch, names)}]
    texts = [_encode(_content(text)) if text == own else text for text in texts]
    return b"".join(texts).decode(errors="replace")


def _tags(names: list[str]) -> set[str]:
    return {
        found[1] for n in names for kind in (TAGGED, _CLAIM, MARK) if (found := kind.fullmatch(n))
    }


def claim_of(tag: str) -> str:
    return f".storage-core-{tag}.claim"


def _cleared(store: Store) -> OSError:
    return OSError(
        errno.ECANCELED,
        f"Another save to {printable(store.describe())} took this one for dead and cleared its "
        "files, so it was not committed. Save again, one save at a time.",
    )


def _encode(index: Mapping[str, Any]) -> bytes:
    return json.dumps(index, indent=2).encode() + b"\n"


def _content(index: bytes | None) -> dict[str, Any]:
    """Return an index without what it says about the one before it."""
    return {key: value for key, value in _parse(index or b"{}").items() if key != _REPLACES}


def _parse(index: bytes) -> dict[str, Any]:
    try:
        return parse_object(index, "index")
    except FileFormatError:  # A damaged checkpoint can be replaced too.
        return {}
