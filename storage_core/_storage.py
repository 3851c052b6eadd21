# cython: binding=True
"""Storage: a flat, typed window on one allocation."""

from __future__ import annotations

import builtins
from contextlib import AbstractContextManager
from typing import Any, NoReturn

from storage_core._array import BaseArray
from storage_core._base import dtypes
from storage_core._base.device import DeviceLike
from storage_core._base.dtypes import DTypeLike, NDArray, pattern_of
from storage_core._base.indexing import clamp
from storage_core._base.sizes import as_integer, as_size
from storage_core._blocks import NativeView, array_block, native_block
from storage_core._copy.operations import copy, duplicate, fill
from storage_core._copy.routes import NON_BLOCKING
from storage_core._interop.data import import_data, release_on_error
from storage_core._interop.external import alignment_of
from storage_core._memory.devices import get_context, host_context
from storage_core._memory.view import StridedView, flat_view
from storage_core.errors import (
    DTypeMismatchError,
    InvalidArgumentError,
    OutOfBoundsError,
    ShapeMismatchError,
)

_new = object.__new__


class Storage(BaseArray):
    """Elements of one dtype in a row, on one device. Views share the memory and keep it alive.

    Make one with `empty`, `zeros`, `full`, `asstorage` or `from_native`.
    """

    __slots__ = ()

    def __init__(self, *arguments: NoReturn, **keywords: NoReturn) -> None:
        raise InvalidArgumentError("Make a Storage with empty(), zeros(), full() or asstorage().")

    def __len__(self) -> int:
        return self._view.size

    def __repr__(self) -> str:
        flags = [name for name in ("is_pinned", "readonly") if getattr(self, name)]
        details = "".join(f", {name}=True" for name in flags)
        return f"Storage(len={len(self)}, dtype={self.dtype}, device='{self.device}'{details})"

    @property
    def nbytes(self) -> int:
        """The size of the window."""
        return self._view.nbytes

    @property
    def offset(self) -> int:
        """How many elements lie between the start of the allocation and the window."""
        return self._view.start // self._view.itemsize

    @property
    def is_cpu(self) -> bool:
        """Whether this is host memory."""
        return self._view.allocation.context.is_host

    @property
    def is_gpu(self) -> bool:
        """Whether the device is any but cpu and meta."""
        return not (self.is_cpu or self.is_meta)

    @property
    def is_meta(self) -> bool:
        """Whether this has a length and a dtype but no memory."""
        return self._view.allocation.context.is_meta

    @property
    def is_pinned(self) -> bool:
        """Whether this is host memory that a backend has page-locked for us."""
        return self._view.allocation.block.pinned_for is not None

    @property
    def readonly(self) -> bool:
        """Whether writing is refused. Views inherit this."""
        return self._view.readonly

    @property
    def ref_count(self) -> int:
        """How many Storage objects, Tensors and exports hold the allocation."""
        return self._view.allocation.ref_count()

    @property
    def is_unique(self) -> bool:
        """Whether nothing else can see the memory: no view, export, importer or other process."""
        return self.ref_count == 1 and not self._view.allocation.block.external

    def slice(self, offset: int, length: int) -> Storage:
        """Return a view of `length` elements from `offset` on. Out of range raises."""
        if type(offset) is not int or type(length) is not int or length < 0:
            offset, length = as_integer(offset, "offset"), as_size(length, "length")
        view = self._view
        if offset < 0 or (offset + length) * view.itemsize > view.nbytes:
            raise OutOfBoundsError(
                f"{length} elements from offset {offset} do not fit in a storage of {len(self)}."
            )
        start = view.start + offset * view.itemsize
        return storage_of(flat_view(view.allocation, start, length, view.dtype, view.readonly))

    def __getitem__(self, key: builtins.slice) -> Storage:
        if type(key) is slice:
            start, count, step = clamp(key, self._view.size)
            if step == 1:
                return self.slice(start, count)
        raise InvalidArgumentError(
            f"A Storage takes slices with step 1, such as s[2:5], not {key!r}. "
            "Read values with tolist(), or use a Tensor for steps."
        )

    def view(self, dtype: DTypeLike | None = None) -> Storage:
        """Return another handle on the same bytes, reinterpreted if `dtype` is given."""
        view = self._view
        wanted = view.dtype if dtype is None else dtypes.resolve(dtype)
        if wanted is view.dtype:
            return storage_of(view)
        if view.start % wanted.itemsize or view.nbytes % wanted.itemsize:
            raise ShapeMismatchError(
                f"{view.nbytes} bytes at byte offset {view.start} cannot be viewed as {wanted}: "
                f"both must divide by {wanted.itemsize}."
            )
        allocation = view.allocation
        is_imported = allocation.block.external and view.nbytes
        if is_imported and allocation.position()[1] % alignment_of(wanted, allocation.context):
            raise ShapeMismatchError(f"The memory is not aligned for {wanted}. View a clone().")
        return storage_of(view.part(0, view.nbytes, wanted))

    def __copy__(self) -> Storage:
        return self.view()

    @release_on_error
    def copy_from(self, src: object, *, non_blocking: bool = False) -> None:
        """Overwrite the elements with `src`, which has the same length and dtype.

        `src` is any data, on any device. If the two overlap, this acts like memmove.
        """
        target = self._view
        if target.readonly:
            target.require_writable()
        source = import_data(src, target.dtype)[0]
        if source.dtype is not target.dtype:
            raise DTypeMismatchError(
                f"The target holds {target.dtype} and the source {source.dtype}. "
                f'Convert the source first, with to(dtype="{target.dtype}").',
                expected=target.dtype,
                got=source.dtype,
            )
        if source.nbytes != target.nbytes:
            raise ShapeMismatchError(
                f"The target has {target.size} elements and the source {source.size}. "
                "Slice one of them to match."
            )
        copy(target, source, NON_BLOCKING if non_blocking else 0)

    def fill(self, value: complex) -> None:
        """Set every element to `value`, on the device."""
        view = self._view
        if view.readonly:
            view.require_writable()
        fill(view, pattern_of(value, view.dtype))

    def pin(self, device: DeviceLike) -> Storage:
        """Return a host copy page-locked for that device's backend, or `self` if it already is.

        Where the backend cannot pin, the copy is ordinary memory.
        """
        view, context = self._view, get_context(device)
        pinned_for = view.allocation.block.pinned_for
        if pinned_for is not None and pinned_for.backend is context.backend:
            return self
        return storage_of(duplicate(view, host_context(), view.dtype, 0, context))

    def tolist(self) -> list[Any]:
        """Return the values as Python numbers, from any device."""
        values: list[Any] = self.to_numpy().tolist()
        return values

    def reading(self, *, timeout: float | None = None) -> AbstractContextManager[NDArray]:
        """Hold a read guard for a `with` block, and give it a read-only array. cpu only."""
        return array_block(self._view, False, timeout)

    def writing(self, *, timeout: float | None = None) -> AbstractContextManager[NDArray]:
        """Hold a write guard for a `with` block, and give it an array. cpu only."""
        return array_block(self._view, True, timeout)

    def native(
        self, *, write: bool, timeout: float | None = None
    ) -> AbstractContextManager[NativeView]:
        """Hold a guard for a `with` block, and give it the backend's own buffer and stream.

        Work queued on that stream inside the block is ordered with all other use of the window.
        """
        return native_block(self._view, bool(write), timeout)

    def _like(self, view: StridedView) -> Storage:
        return storage_of(view)

    def _kind(self) -> tuple[object, ...]:
        return ("storage",)


def storage_of(view: StridedView) -> Storage:
    """Make a Storage of a flat view."""
    storage = _new(Storage)
    storage._view = view
    storage._counter = view.allocation.counter
    return storage
