"""`load`: checks the headers, allocates every tensor, and only then reads.

So a checkpoint that does not fit fails at once, and meta takes the same blocks as any device.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from mmap import ACCESS_READ
from mmap import mmap as map_file

import numpy as np

from storage_core._base import dtypes
from storage_core._base.device import DeviceLike
from storage_core._base.dtypes import DType, DTypeLike
from storage_core._base.sizes import format_bytes
from storage_core._interop.external import alignment_of, wrap_array
from storage_core._io.checkpoint import Stored, open_checkpoint
from storage_core._io.header import Entry
from storage_core._io.paths import PathLike
from storage_core._io.reading import read_all
from storage_core._io.text import quoted
from storage_core._memory.allocation import allocate
from storage_core._memory.devices import get_context
from storage_core._memory.view import StridedView, packed_view
from storage_core._runtime.context import DeviceContext
from storage_core._tensor import Tensor, tensor_of
from storage_core.errors import InvalidArgumentError, OutOfMemoryError


def load(
    path: PathLike,
    device: DeviceLike = "cpu",
    dtype: DTypeLike | None = None,
    *,
    names: Iterable[str] | None = None,
    mmap: bool = False,
    progress: Callable[[int, int], object] | None = None,
) -> dict[str, Tensor]:
    """Read a safetensors checkpoint onto a device. A load that fails frees all that it took.

    Args:
        path: A `.safetensors` file, a `*.safetensors.index.json`, or a folder that holds either.
        device: Where to. "meta" reads only the headers, and counts the memory that it would take.
        dtype: What to convert the floating tensors to. The others keep their dtype.
        names: The tensors to read, or None for all.
        mmap: Map the files instead of reading them, on cpu only. The tensors are read-only, and
            the files must not be changed in place while they live.
        progress: Called on this thread with the bytes of tensor data read so far, and their total.
    """
    context, wanted = get_context(device), None if dtype is None else dtypes.resolve(dtype)
    if mmap and not context.is_host:
        raise InvalidArgumentError(f"mmap=True needs the device cpu, not {context.device}.")
    if progress is not None and not callable(progress):
        raise InvalidArgumentError(f"progress must be a function or None, not {quoted(progress)}.")
    with open_checkpoint(path, names) as tensors:
        mapped: list[Stored] = []
        copied: list[Stored] = []
        for stored in tensors:
            (mapped if mmap and _is_mappable(stored.entry, context, wanted) else copied).append(
                stored
            )
        report = _counter(progress, _bytes_of(tensors))
        views: dict[str, StridedView] = {}
        try:
            _allocate(views, copied, context, wanted, readonly=bool(mmap))
            report(0)
            if context.is_meta:
                context.count_transfer(sum(view.nbytes for view in views.values()), 0)
            else:
                read_all([(stored, views[stored.entry.name]) for stored in copied], context, report)
            if unread := _bytes_of(tensors if context.is_meta else mapped):
                report(unread)
            for file in {file for file, _ in tensors}:
                file.require_unchanged()
            views |= _map(mapped)
            ordered = {entry.name: views[entry.name] for _, entry in tensors}
            return {name: tensor_of(view, view, False) for name, view in ordered.items()}
        except BaseException:
            for view in views.values():
                view.allocation.release()
            raise


def _allocate(
    views: dict[str, StridedView],
    tensors: list[Stored],
    context: DeviceContext,
    wanted: DType | None,
    *,
    readonly: bool,
) -> None:
    """Add a view for each tensor to `views`, where the caller finds them if this fails."""
    for _, entry in tensors:
        dtype, shape = _result_dtype(entry, wanted), entry.shape
        try:
            allocation = allocate(context, _result_bytes(entry, wanted))
        except OutOfMemoryError as error:
            needed = format_bytes(sum(_result_bytes(other, wanted) for _, other in tensors))
            raise OutOfMemoryError(
                f"The checkpoint's {needed} do not fit. At tensor {quoted(entry.name)}, {error}"
            ) from error.__cause__
        views[entry.name] = packed_view(allocation, 0, math.prod(shape), dtype, shape, readonly)


def _map(tensors: list[Stored]) -> dict[str, StridedView]:
    files = {file for file, _ in tensors}
    maps = {file: map_file(file.descriptor, file.size, access=ACCESS_READ) for file in files}
    return {
        name: wrap_array(np.ndarray(shape, dtype, maps[file], start))[0]
        for file, (name, dtype, shape, start, _) in tensors
    }


def _is_mappable(entry: Entry, context: DeviceContext, wanted: DType | None) -> bool:
    is_aligned = entry.start % alignment_of(entry.dtype, context) == 0
    return is_aligned and entry.nbytes > 0 and _result_dtype(entry, wanted) is entry.dtype


def _result_dtype(entry: Entry, wanted: DType | None) -> DType:
    return wanted if wanted is not None and dtypes.is_floating(entry.dtype) else entry.dtype


def _result_bytes(entry: Entry, wanted: DType | None) -> int:
    return math.prod(entry.shape) * _result_dtype(entry, wanted).itemsize


def _bytes_of(tensors: list[Stored]) -> int:
    return sum(entry.nbytes for _, entry in tensors)


def _counter(progress: Callable[[int, int], object] | None, total: int) -> Callable[[int], None]:
    """Return a function that adds up bytes, and tells `progress` each new sum."""
    done = 0

    def report(nbytes: int) -> None:
        nonlocal done
        done += nbytes
        if progress is not None:
            progress(done, total)

    return report
