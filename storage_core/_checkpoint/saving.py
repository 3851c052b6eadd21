"""`save`: checks the whole tree and lays out its files, and only then writes."""

from __future__ import annotations

import posixpath
from collections.abc import Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any

from storage_core._base.sizes import parse_bytes
from storage_core._checkpoint import committing, running, stores
from storage_core._checkpoint.choosing import SINGLE
from storage_core._checkpoint.formats import safetensors, tree_record
from storage_core._checkpoint.sources import Location
from storage_core._checkpoint.stores.base import Sink, Store
from storage_core._checkpoint.text import printable
from storage_core._checkpoint.writing import File, Progress, Sender, lay_out, view_of
from storage_core._interop.data import release_on_error
from storage_core._memory.view import StridedView
from storage_core.errors import InvalidArgumentError

Tree = Mapping[Any, Any] | list[Any] | tuple[Any, ...]

_OTHER_SUFFIXES = {
    ".json": "an index",
    ".gguf": "a GGUF file",
    **dict.fromkeys((".npy", ".npz"), "a NumPy file"),
    **dict.fromkeys((".pt", ".pth", ".bin", ".ckpt", ".distcp"), "a torch file"),
    **dict.fromkeys((".pkl", ".pickle"), "a pickle"),
    **dict.fromkeys((".h5", ".hdf5", ".keras", ".onnx", ".msgpack", ".tflite"), "another format"),
}


@release_on_error
def save(
    path: Location,
    tensors: Tree,
    *,
    metadata: Mapping[str, str] | None = None,
    max_shard_size: int | str | None = None,
    background: bool = False,
    progress: Progress | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Future[None] | None:
    """Write safetensors. Whatever goes wrong, `path` holds the old checkpoint or the new one.

    Args:
        path: A path or URL: of a file, or with `max_shard_size` of a folder. Or an open file.
        tensors: Dicts, lists and tuples of plain values, and of data on any device.
        metadata: Strings to keep in the header.
        max_shard_size: The most tensor data in one file, such as "5GB". A larger tensor is alone.
        background: Return a future as soon as the values have been copied.
        progress: Called with the bytes of tensor data written so far, and their total.
        storage_options: For a URL, the settings of its fsspec file system.
    """
    flattened = tree_record.flatten(tensors)
    return save_flattened(
        path, flattened, metadata, max_shard_size, background, progress, storage_options
    )


def save_flattened(
    path: Location,
    flattened: tree_record.Flattened,
    metadata: Mapping[str, str] | None = None,
    max_shard_size: int | str | None = None,
    background: bool = False,
    progress: Progress | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Future[None] | None:
    leaves, record = flattened
    views = {name: view_of(name, data) for name, data in leaves.items()}
    first = safetensors.with_record(metadata, record, in_folder=max_shard_size is not None)
    if max_shard_size is None:
        sink, name = stores.locate_file(path, storage_options)
        _check_suffix(sink, name)
        work = partial(_write_file, sink, name)
        return running.run((sink.key, name), [lay_out(views, first)], work, progress, background)
    groups = _split(views, parse_bytes(max_shard_size, "max_shard_size"))
    store = stores.locate_folder(path, storage_options)
    others = safetensors.with_record(metadata, None, in_folder=True)
    files = [lay_out(group, others if place else first) for place, group in enumerate(groups)]
    work = partial(_write_folder, store, [list(group) for group in groups])
    return running.run((store.key, SINGLE), files, work, progress, background)


def _check_suffix(sink: Sink, name: str) -> None:
    if other := _OTHER_SUFFIXES.get(posixpath.splitext(name)[1].lower()):
        raise InvalidArgumentError(
            f"save writes one safetensors file, and {printable(sink.describe(name))} would be "
            f"taken for {other}. End the name with .safetensors."
        )


def _split(views: dict[str, StridedView], most: int) -> list[dict[str, StridedView]]:
    """Fill shards in the order of the tensors."""
    if not most:
        raise InvalidArgumentError("max_shard_size must be more than 0.")
    groups: list[dict[str, StridedView]] = [{}]
    size = 0
    for name, view in views.items():
        if size and view.nbytes and size + view.nbytes > most:
            groups.append({})
            size = 0
        groups[-1][name] = view
        size += view.nbytes
    return groups


def _write_file(sink: Sink, name: str, files: list[File], send: Sender) -> None:
    with sink.replace(name, files[0].size) as write:
        send(files[0], write)


def _write_folder(store: Store, groups: list[list[str]], files: list[File], send: Sender) -> None:
    store.make()
    committing.clear(store)
    if len(files) == 1:
        with committing.committing_single(store, files[0].size) as write:
            send(files[0], write)
        return
    with committing.claiming(store) as tag:
        committing.write_shards(store, tag, files, send)
        homes = {
            name: committing.shard_name(tag, number, len(groups))
            for number, names in enumerate(groups, 1)
            for name in names
        }
        index = {"metadata": {"total_size": send.total}, "weight_map": homes}
        committing.commit(store, index, [tag])
