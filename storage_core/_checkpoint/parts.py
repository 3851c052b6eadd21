"""Many writers, one checkpoint: each saves its blocks to a file, and one commit lists them all.

The writers never hear of each other. All that the commit knows comes from their receipts.
"""

from __future__ import annotations

import errno
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from storage_core._base import dtypes
from storage_core._base.layout import Axes
from storage_core._checkpoint import clearing, committing, running, stores
from storage_core._checkpoint.choosing import SINGLE
from storage_core._checkpoint.formats import parts_index, pieces, safetensors, tree_record
from storage_core._checkpoint.formats.entries import Leaf, Repeated
from storage_core._checkpoint.formats.parts_index import Tiled
from storage_core._checkpoint.formats.pieces import Block
from storage_core._checkpoint.saving import Tree
from storage_core._checkpoint.sources.local import PathLike
from storage_core._checkpoint.stores.base import Store
from storage_core._checkpoint.text import printable, quoted
from storage_core._checkpoint.writing import File, Part, Progress, Sender, lay_out, view_of
from storage_core._interop.data import release_on_error
from storage_core.errors import (
    DTypeMismatchError,
    InvalidArgumentError,
    ShapeMismatchError,
)


class _Given(NamedTuple):
    """A writer's block of a tensor that has this `dtype` and `shape`."""

    dtype: str
    shape: Axes
    block: Block


@dataclass(frozen=True, repr=False)
class Receipt:
    """What one writer has saved, for `commit_parts`."""

    tag: str
    began: int
    tensors: dict[str, _Given]
    record: str | None

    def __repr__(self) -> str:
        return f"<Receipt for {len(self.tensors)} tensors in {_file_of(self.tag)}>"


@release_on_error
def save_parts(
    folder: PathLike,
    tensors: Tree,
    *,
    background: bool = False,
    progress: Progress | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Receipt | Future[Receipt]:
    """Write one writer's share of a checkpoint, which nobody sees until `commit_parts`.

    Args:
        folder: The path or URL of the checkpoint's folder, the same for all its writers.
        tensors: A tree as for `save`, with a `Part` for each tensor of which this has a block.
        background: Return a future of the receipt as soon as the values have been copied.
        progress: Called with the bytes of tensor data written so far, and their total.
        storage_options: For a URL, the settings of its fsspec file system.

    Returns:
        A receipt, which can be pickled and holds no tensor's data.
    """
    leaves, record = tree_record.flatten(tensors)
    views, given = {}, {}
    for name, leaf in leaves.items():
        views[name] = view = view_of(name, leaf.data if isinstance(leaf, Part) else leaf)
        part = leaf if isinstance(leaf, Part) else Part(None, view.shape, (0,) * len(view.shape))
        block = Block(part.offset, view.shape)
        if not pieces.fits(block, part.shape):
            raise ShapeMismatchError(
                f"Tensor {quoted(name)} has the shape {part.shape}, so a Part of shape "
                f"{block.shape} cannot start at {block.offset}."
            )
        given[name] = _Given(dtypes.name_of(view.dtype), part.shape, block)
    store = stores.locate_folder(folder, storage_options)
    work = partial(_write, store, time.time_ns(), given, record)
    # Each has a file of its own, so writers that share a process need not take turns.
    return running.run(object(), [lay_out(views, None)], work, progress, background)


def _write(
    store: Store,
    began: int,
    given: dict[str, _Given],
    record: str | None,
    files: list[File],
    send: Sender,
) -> Receipt:
    store.make()
    with clearing.writing(store, began) as tag:
        committing.write_shards(store, tag, files, send)
    return Receipt(tag, began, given, record)


def commit_parts(
    folder: PathLike,
    receipts: Iterable[Receipt],
    *,
    metadata: Mapping[str, str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Make what these writers saved the folder's checkpoint, in one step, and remove the old one.

    Args:
        folder: The one that `save_parts` was given.
        receipts: One from each writer. Of what several of them give, the first counts.
        metadata: Strings to keep with the checkpoint.
        storage_options: For a URL, the settings of its fsspec file system.
    """
    listed = list(receipts) if isinstance(receipts, Iterable) else []
    if not listed or not all(isinstance(receipt, Receipt) for receipt in listed):
        raise InvalidArgumentError(
            f"receipts must list what each save_parts returned, not {quoted(listed or receipts)}. "
            "Of a future, take the result()."
        )
    checked = safetensors.with_record(metadata, None, in_folder=False)
    index = parts_index.encode(*_join(listed), checked or {})
    store = stores.locate_folder(folder, storage_options)
    running.run((store.key, SINGLE), [], partial(_commit, store, index, listed), None, False)


def _commit(store: Store, index: dict[str, Any], receipts: list[Receipt], *_: object) -> None:
    used, names = set(index["files"]), list[str]()
    with suppress(FileNotFoundError):
        names = store.names()
    if absent := used.difference(names):
        raise FileNotFoundError(
            errno.ENOENT,
            f"A receipt names {min(absent)}, which is not in {printable(store.describe())}. It is "
            "for another folder, or a later save has cleared it. Save the parts again.",
        )
    own = committing.commit(store, index, {r.tag for r in receipts if _file_of(r.tag) in used})
    clearing.clear_before(store, max(r.began for r in receipts), [r.tag for r in receipts], own)


def _file_of(tag: str) -> str:
    return committing.shard_name(tag, 1, 1)


def _join(receipts: list[Receipt]) -> tuple[dict[str, Tiled], str | None]:
    """Return the whole tensors, and the record of the tree that the writers have between them."""
    data: set[str] = set()  # The other tensors are numbers, which are stored in the record too.

    def as_given(node: Any) -> Any:
        """Return a restored tree as `flatten` takes it, with stand-ins for the tensors."""
        if type(node) is Leaf:
            data.add(node.name)
            return np.empty(0) if node.is_array else node
        if type(node) is dict:
            return {key: as_given(child) for key, child in node.items()}
        if type(node) in (list, tuple):
            return type(node)(map(as_given, node))
        return node.value if type(node) is Repeated else node

    def tree_of(receipt: Receipt) -> Any:
        if receipt.record is None:
            return as_given({name: Leaf(name) for name in receipt.tensors})
        return as_given(tree_record.restore(receipt.record, receipt.tensors))

    tree = reduce(_union, map(tree_of, {r.record or r.tag: r for r in receipts}.values()))
    leaves, record = tree_record.flatten(tree)
    if lost := [name for name in data if not isinstance(leaves.get(name), Leaf | np.ndarray)]:
        raise InvalidArgumentError(
            f"The writers disagree about {quoted(min(lost))}: it is a tensor for one, and an "
            "earlier one has something else in its place."
        )
    tensors: dict[str, Tiled] = {}
    for receipt in receipts:
        file = _file_of(receipt.tag)
        for name, given in receipt.tensors.items():
            if name in data or (name in leaves and name not in tensors):
                _add(name, tensors.setdefault(name, Tiled(*given[:2], {})), given, file)
    for name, tiled in tensors.items():
        if cause := pieces.flaw(tiled.shape, list(tiled.files)):
            raise InvalidArgumentError(f"Tensor {quoted(name)} {cause}. Nothing was committed.")
    return {name: tensors[name] for name in leaves}, record


def _union(first: Any, later: Any) -> Any:
    """Add to a tree the keys that only a later one has."""
    if type(first) is type(later) is dict:
        for key, child in later.items():
            first[key] = _union(first[key], child) if key in first else child
    elif type(first) is type(later) and type(first) in (list, tuple) and len(first) == len(later):
        return type(first)(map(_union, first, later))
    return first


def _add(name: str, tiled: Tiled, given: _Given, file: str) -> None:
    if given.dtype != tiled.dtype:
        raise DTypeMismatchError(
            f"Tensor {quoted(name)} is {tiled.dtype} for one writer and {given.dtype} for another.",
            dtypes.resolve(tiled.dtype),
            dtypes.resolve(given.dtype),
        )
    if given.shape != tiled.shape:
        raise ShapeMismatchError(
            f"Tensor {quoted(name)} has the shape {tiled.shape} for one writer and {given.shape} "
            "for another. Give each block as a Part, with the shape of the whole."
        )
    if all(given.block.shape):
        tiled.files.setdefault(given.block, file)
