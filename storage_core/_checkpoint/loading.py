"""A load checks the headers and the arguments, allocates every tensor, and only then reads.

So a checkpoint that does not fit fails at once, and meta takes the same blocks as any device.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from storage_core._api.tensor import Tensor, tensor_of
from storage_core._base import dtypes
from storage_core._base.device import DeviceLike
from storage_core._base.dtypes import DType, DTypeLike
from storage_core._base.layout import c_strides
from storage_core._base.sizes import format_bytes
from storage_core._checkpoint import decoding, scales, selecting, targets
from storage_core._checkpoint.formats import pieces
from storage_core._checkpoint.formats.entries import Entry, is_packed
from storage_core._checkpoint.jobs import Job, batches
from storage_core._checkpoint.lazy import Stored
from storage_core._checkpoint.quantized import Quantized
from storage_core._checkpoint.reading import read_all
from storage_core._checkpoint.shards import Shards
from storage_core._checkpoint.sources import direct
from storage_core._checkpoint.sources.base import Mapper
from storage_core._checkpoint.text import printable, quoted
from storage_core._interop import torch_tensors
from storage_core._interop.external import alignment_of, wrap_array
from storage_core._memory.view import StridedView, packed_view, strided_view
from storage_core._placement.allocating import allocate, allocate_spilled
from storage_core._placement.devices import get_context
from storage_core.errors import (
    FileFormatError,
    InvalidArgumentError,
    OutOfMemoryError,
)


class Load:
    """One call of `load`. Making it checks the arguments that need no file."""

    def __init__(
        self,
        device: DeviceLike,
        dtype: DTypeLike | None,
        names: Iterable[str] | None,
        mmap: bool,
        progress: Callable[[int, int], object] | None,
        slices: Mapping[str, Any] | None,
        into: Mapping[str, Any] | None,
        direct: bool | None = None,
        lazy: bool = False,
    ) -> None:
        self._context = context = get_context(device)
        self._dtype = None if dtype is None else dtypes.resolve(dtype)
        if self._dtype is not None and self._dtype.kind in "biu":
            raise InvalidArgumentError(
                f"dtype={dtypes.name_of(self._dtype)} would cut the floating tensors to whole "
                "numbers, since a load does not quantize. Give a floating dtype, or none."
            )
        if mmap and not context.is_host:
            raise InvalidArgumentError(f"mmap=True needs the device cpu, not {context.device}.")
        if lazy and (mmap or into is not None):
            raise InvalidArgumentError(
                "lazy=True leaves the tensors in their files, so it excludes mmap and into."
            )
        self._lazy = bool(lazy)
        if progress is not None and not callable(progress):
            raise InvalidArgumentError(
                f"progress must be a function or None, not {quoted(progress)}."
            )
        if direct not in (None, False, True):
            raise InvalidArgumentError(f"direct must be True, False or None, not {quoted(direct)}.")
        if direct and mmap:
            raise InvalidArgumentError("mmap=True maps the page cache, which direct=True avoids.")
        self._mmap, self._progress, self._direct = bool(mmap), progress, direct
        self._slices = selecting.as_mapping(slices, "slices")
        self._into = targets.flattened(selecting.as_mapping(into, "into"))
        self._names = selecting.as_names(
            self._into if names is None and into is not None else names
        )
        self._done = self._total = 0

    def run(self, shards: Shards) -> dict[str, Tensor]:
        if self._mmap and not shards.folder.is_local:
            raise InvalidArgumentError(
                f"mmap=True needs the path of a local file, which {printable(shards.name)} is not."
            )
        given = self._import_targets()
        self._quantized = quantized = Quantized(shards, self._dtype, given)
        entries = self._describe(shards, given)
        if self._lazy:
            self._report(0)
            files = shards.keep_open()
            return {name: self._lazy_tensor(name, entry, files) for name, entry in entries.items()}
        self._total = sum([entry.nbytes for entry in entries.values()])
        mapped = self._map(entries, given) if self._mmap else {}
        fresh: dict[str, StridedView] = {}
        try:
            unread = self._allocate(fresh, entries, given.keys() | mapped.keys())
            self._report(0)
            with direct.chosen(self._direct, self._total, fresh, given):
                for jobs in batches(unread.values(), fresh.values()):
                    read_all(jobs, self._report, is_new=True)
            if given:
                torch_tensors.mark_written(self._into[name] for name in given)
                with direct.chosen(self._direct, self._total, fresh, given):
                    read_all(_jobs_for(given, entries), self._report)
            if self._done < self._total:  # What is mapped, or is on meta.
                self._report(self._total - self._done)
            shards.require_unchanged(quantized.stored_names(entries))
            views = fresh
            if given or mapped:
                views = fresh | given | mapped
                views = {name: views[name] for name in self._names or entries}
            return {name: tensor_of(view, view, False) for name, view in views.items()}
        except BaseException:
            for view in fresh.values():
                view.allocation.release()
            raise

    def _import_targets(self) -> dict[str, StridedView]:
        given = {}
        for name in self._names or () if self._into else ():
            if name in self._into:
                with selecting.naming(name):
                    given[name] = targets.import_target(self._into[name])
        return given

    def _describe(self, shards: Shards, given: dict[str, StridedView]) -> dict[str, Entry]:
        """Return the elements to read for each name, and fit the `given` views to them."""
        quantized = self._quantized
        entries = quantized.entries(self._names)
        if renamed := quantized.renamed:
            self._names = self._names and [renamed.get(name, name) for name in self._names]
            self._slices = {renamed.get(name, name): key for name, key in self._slices.items()}
        absent = [name for name in self._names or () if name not in entries]
        for name in (*absent, *self._slices):
            if not (name in given or name in entries or quantized.is_known(name)):
                raise selecting.no_such_tensor(shards, name)
        encoded = [name for name, entry in entries.items() if entry.encoding is not None]
        for name in dict.fromkeys((*encoded, *self._slices, *given)):
            if name in entries:
                entries[name] = self._refine(name, entries[name], given)
        if given:
            writers = targets.last_writers({n: v for n, v in given.items() if n in entries})
            for name, view in given.items():
                writer = writers.get(targets.place_of(view)) if view.nbytes else None
                if writer is None and name in absent:
                    raise selecting.no_such_tensor(shards, name)
                if writer not in (None, name):
                    entries.pop(name, None)
        pieces.open_needed(entries)
        return entries

    def _refine(self, name: str, entry: Entry, given: dict[str, StridedView]) -> Entry:
        entry = targets.typed(entry, target := given.get(name))
        encoding = entry.encoding
        if encoding is not None and encoding.problem is not None:
            raise FileFormatError(
                f"{printable(entry.source.name)}: tensor {quoted(name)} {encoding.problem} "
                "Leave it out with names=."
            )
        with selecting.naming(name):
            if name in self._slices:
                entry = selecting.sliced(entry, self._slices[name])
            if encoding is not None and entry.scaling is None:
                wanted = self._dtype if target is None else target.dtype
                context = self._context if target is None else target.allocation.context
                if encoding.decoder is None or wanted is None or not dtypes.is_floating(wanted):
                    entry = selecting.as_bytes(entry)
                elif not context.is_meta:
                    decoding.require_decoder(encoding)
            if target is not None:
                given[name] = targets.fitted(target, self._into[name], entry)
        return entry

    def _map(
        self, entries: dict[str, Entry], given: dict[str, StridedView]
    ) -> dict[str, StridedView]:
        """Return views of the files for the tensors that lie there just as they are wanted."""
        files: dict[Mapper, dict[str, int]] = {}
        for name, entry in entries.items():
            source, start, nbytes, dtype, _, _, _, fixes, _, _ = entry
            if dtype is None or self._result_dtype(name, entry) is not dtype or name in given:
                continue
            if not nbytes or fixes or not is_packed(entry):
                continue
            found = source.mapping()
            if found is not None and (found[1] + start) % alignment_of(dtype, self._context) == 0:
                files.setdefault(found[0], {})[name] = found[1] + start
        views = {}
        for map_range, starts in files.items():
            low = min(starts.values())
            high = max(start + entries[name].nbytes for name, start in starts.items())
            memory = np.frombuffer(map_range(low, high), np.uint8)
            for name, start in starts.items():
                array = np.ndarray(entries[name].shape, entries[name].dtype, memory, start - low)
                views[name] = wrap_array(array)[0]
        return views

    def _lazy_tensor(self, name: str, entry: Entry, files: object) -> Tensor:
        context, dtype, count = (
            self._context,
            self._result_dtype(name, entry),
            math.prod(entry.shape),
        )
        stored, nbytes = Stored(entry, dtype, files, bool(self._direct)), count * dtype.itemsize
        allocation = allocate_spilled(context, nbytes, stored) if count else allocate(context, 0)
        view = packed_view(allocation, 0, count, dtype, entry.shape, False)
        return tensor_of(view, view, False)

    def _allocate(
        self, views: dict[str, StridedView], entries: dict[str, Entry], placed: set[str]
    ) -> dict[str, Entry]:
        """Return the other tensors, and add their views to `views`, even if this then fails."""
        if placed:
            entries = {name: entry for name, entry in entries.items() if name not in placed}
        context, readonly, converts = self._context, self._mmap, self._dtype is not None
        shape: Any = None
        try:
            for name, entry in entries.items():
                dtype: Any = self._result_dtype(name, entry) if converts else entry.dtype
                if entry.shape is not shape:  # Neighbours are often alike, and share their strides.
                    shape = entry.shape
                    count, strides = math.prod(shape), c_strides(shape)
                allocation = allocate(context, count * dtype.itemsize)
                views[name] = strided_view(allocation, 0, dtype, shape, strides, readonly)
        except OutOfMemoryError as error:
            sizes = (
                math.prod(e.shape) * self._result_dtype(n, e).itemsize for n, e in entries.items()
            )
            unmapped = (
                " These cannot be mapped: they are converted or compressed, or do not start at a "
                "multiple of their item size in the file."
            )
            raise OutOfMemoryError(
                f"The checkpoint's {format_bytes(sum(sizes))} do not fit.{unmapped * self._mmap} "
                f"At tensor {quoted(name)}, {error} With lazy=True, each is read only when used."
            ) from error.__cause__
        return entries

    def _result_dtype(self, name: str, entry: Entry) -> DType:
        stored, wanted = entry.dtype, self._dtype
        if wanted is None:
            assert stored is not None
            return stored
        if stored is None:
            return wanted
        converts = dtypes.is_floating(stored) and dtypes.name_of(stored) != scales.EXPONENTS
        return wanted if converts and name not in self._quantized.uncast else stored

    def _report(self, nbytes: int) -> None:
        self._done += nbytes
        if self._progress is not None:
            self._progress(self._done, self._total)


def _jobs_for(given: dict[str, StridedView], entries: dict[str, Entry]) -> list[Job]:
    return [(entries[name], view) for name, view in given.items() if name in entries]
