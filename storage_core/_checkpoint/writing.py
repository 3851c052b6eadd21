"""Safetensors files that are about to be written: checked, laid out, and sent in bounded chunks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from storage_core._base import dtypes
from storage_core._base.indexing import as_axes
from storage_core._checkpoint.formats import safetensors
from storage_core._checkpoint.formats.entries import checked_shape
from storage_core._checkpoint.stores.base import Write
from storage_core._checkpoint.text import quoted
from storage_core._copy import streaming
from storage_core._interop.data import import_data
from storage_core._memory.view import StridedView
from storage_core.errors import (
    FileFormatError,
    InvalidArgumentError,
    StorageError,
    UnsupportedDTypeError,
)

Progress: TypeAlias = Callable[[int, int], object]


@dataclass(frozen=True, eq=False)
class Part:
    """One writer's block of a tensor, for `save_parts`.

    Attributes:
        data: The block: any data, on any device.
        shape: That of the whole tensor.
        offset: The index in the whole tensor of the block's first element.
    """

    data: Any
    shape: tuple[int, ...]
    offset: tuple[int, ...]

    def __post_init__(self) -> None:
        shape, offset = as_axes(self.shape, "shape"), as_axes(self.offset, "offset")
        try:
            is_sound = len(checked_shape(shape)) == len(offset) and min(offset, default=0) >= 0
        except FileFormatError:
            is_sound = False
        if not is_sound:
            raise InvalidArgumentError(
                f"A Part needs the shape of a tensor and an index in it, not {shape} and {offset}."
            )
        vars(self).update(shape=shape, offset=offset)


class File(NamedTuple):
    """A header, and the views whose elements follow it."""

    prefix: bytes
    body: list[StridedView]

    @property
    def size(self) -> int:
        return len(self.prefix) + sum([view.nbytes for view in self.body])


def view_of(name: str, data: object) -> StridedView:
    """Import a leaf of a tree, or say why the format cannot hold it."""
    if name == safetensors.METADATA:
        raise InvalidArgumentError(f"The format reserves the name {name}. Rename that tensor.")
    if isinstance(data, Part):
        raise InvalidArgumentError(f"Tensor {quoted(name)} is a Part, which needs save_parts.")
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


def lay_out(views: Mapping[str, StridedView], metadata: Mapping[str, str] | None) -> File:
    """Place the widest elements first, which aligns every tensor without a gap."""
    starts, start = {}, 0
    for name, view in sorted(views.items(), key=lambda item: -item[1].itemsize):
        starts[name] = start
        start += view.nbytes
    listing = ((name, view.dtype, view.shape, starts[name]) for name, view in views.items())
    body = [views[name] for name in starts if views[name].nbytes]
    return File(safetensors.encode(listing, metadata), body)


class Sender:
    """Writes the files of one save, and reports its progress.

    Args:
        send: Passes a view's elements to a function. The default needs the caller to guard them.
    """

    def __init__(
        self,
        files: Iterable[File],
        progress: Progress | None,
        send: Callable[[StridedView, Write], object] | None = None,
    ) -> None:
        self.total = sum([file.size - len(file.prefix) for file in files])
        self._done, self._progress, self._send = 0, progress, send or streaming.send
        self._report(0)

    def __call__(self, file: File, write: Write) -> None:
        def write_and_report(data: memoryview) -> None:
            write(data)
            self._report(len(data))

        write(memoryview(file.prefix))
        for view in file.body:
            self._send(view, write_and_report)

    def _report(self, nbytes: int) -> None:
        self._done += nbytes
        if self._progress is not None:
            self._progress(self._done, self.total)
