"""`save`: checks every tensor, then writes them in bounded chunks from wherever they are."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

from storage_core._base import dtypes
from storage_core._checkpoint.atomic import replacing
from storage_core._checkpoint.formats import safetensors
from storage_core._checkpoint.sources.base import without_secrets
from storage_core._checkpoint.sources.local import PathLike, as_path
from storage_core._checkpoint.sources.urls import url_or_path
from storage_core._checkpoint.text import is_text, printable, quoted
from storage_core._copy import streaming
from storage_core._interop.data import import_data, release_on_error
from storage_core._memory.view import StridedView
from storage_core._placement.access import Access, guarded
from storage_core.errors import InvalidArgumentError, StorageError, UnsupportedDTypeError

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
    path: PathLike,
    tensors: Mapping[str, object],
    *,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write a safetensors file. If anything goes wrong, a file that was at `path` is untouched.

    Args:
        path: The file to write, in a folder that exists.
        tensors: Any data by name, on any device and with any strides.
        metadata: Strings to keep in the header.
    """
    location = _destination(path)
    if not isinstance(tensors, Mapping):
        raise InvalidArgumentError(
            f"tensors must be a dict of names and data, not a {type(tensors).__name__}."
        )
    if metadata is not None and not safetensors.is_metadata(metadata):
        raise InvalidArgumentError(f"metadata must map strings to strings, not {quoted(metadata)}.")
    views = {name: _view_of(name, data) for name, data in tensors.items()}
    starts = _lay_out(views)
    listing = ((name, view.dtype, view.shape, starts[name]) for name, view in views.items())
    prefix = safetensors.encode(listing, metadata)
    with replacing(location) as file:
        file.write(prefix)
        # One guard over all of them makes the file hold the values of one moment.
        ordered = tuple([views[name] for name in starts if views[name].nbytes])
        guarded(Access(reads=ordered, writes=()), _write_all, file, ordered, bring_back=False)


def _destination(path: PathLike) -> Path:
    url, path = url_or_path(path)
    if url is not None:
        raise InvalidArgumentError(
            f"save writes local files, and {printable(without_secrets(url))} is a URL. "
            "Save to a local path, and upload that file."
        )
    location = as_path(path)
    if os.fsdecode(path).endswith((os.sep, "/")):
        raise InvalidArgumentError(f"{printable(location)}/ is a folder. Add the file's name.")
    if other := _OTHER_SUFFIXES.get(location.suffix.lower()):
        raise InvalidArgumentError(
            f"save writes one safetensors file, and {printable(location)} would be taken for "
            f"{other}. End the name with .safetensors."
        )
    return location


def _view_of(name: str, data: object) -> StridedView:
    if not is_text(name):
        raise InvalidArgumentError(f"A tensor's name must be Unicode text, not {quoted(name)}.")
    if name == safetensors.METADATA:
        raise InvalidArgumentError(f"The format reserves the name {name}. Rename that tensor.")
    try:
        view = import_data(data)[0]
        view.require_values()
        if dtypes.name_of(view.dtype) not in safetensors.CODES:
            raise UnsupportedDTypeError(
                f"safetensors has no {view.dtype}. Convert it to complex64 or view it as float64."
            )
    except StorageError as error:
        error.args = (f"Tensor {quoted(name)} cannot be saved: {error}",)
        raise
    return view


def _lay_out(views: dict[str, StridedView]) -> dict[str, int]:
    """Place the widest elements first, which aligns every tensor without a gap."""
    starts, start = {}, 0
    for name, view in sorted(views.items(), key=lambda item: -item[1].dtype.itemsize):
        starts[name] = start
        start += view.nbytes
    return starts


def _write_all(file: BinaryIO, views: tuple[StridedView, ...]) -> None:
    for view in views:
        streaming.send(view, file.write)
