# cython: binding=True
"""Storage: a flat, typed window on one allocation."""

from __future__ import annotations

import builtins
from contextlib import AbstractContextManager
from typing import NoReturn

from storage_core._api.array import BaseArray
from storage_core._api.scopes import NativeView, native_scope
from storage_core._api.writes import require_dtype
from storage_core._base import cython, dtypes
from storage_core._base.device import DeviceLike
from storage_core._base.dtypes import DType, DTypeLike
from storage_core._base.indexing import clamp
from storage_core._base.sizes import as_integer, as_size
from storage_core._copy.operations import copy, duplicate
from storage_core._copy.routes import NON_BLOCKING
from storage_core._interop.data import import_data, release_on_error
from storage_core._interop.exportable import Exportable
from storage_core._interop.external import alignment_of
from storage_core._memory.view import StridedView, flat_view
from storage_core._placement.devices import get_context, host_context
from storage_core.errors import (
    InvalidArgumentError,
    OutOfBoundsError,
    ShapeMismatchError,
)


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
    def ref_count(self) -> int:
        """How many Storage objects, Tensors and exports hold the allocation."""
        return self._view.allocation.ref_count()

    @property
    def is_unique(self) -> bool:
        """Whether nothing else can see the memory: no view, export, importer or other process."""
        return self.ref_count == 1 and not self._view.allocation.block.external

    @cython.locals(self=Exportable)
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
        require_aligned(view, wanted)
        return storage_of(view.part(0, view.nbytes, wanted))

    def __copy__(self) -> Storage:
        return self.view()

    @release_on_error
    @cython.locals(self=Exportable, source=StridedView)
    def copy_from(self, src: object, *, non_blocking: bool = False, convert: bool = False) -> None:
        """Overwrite the elements with `src`, which has the same length.

        `src` is any data, on any device. If the two overlap, this acts like memmove.
        Its dtype must be the same too, unless `convert` is True.
        """
        target = self._view
        target.require_writable()
        source = import_data(src, target.dtype)[0]
        if source.dtype is not target.dtype:
            require_dtype(target, source, bool(convert))
        if source.nbytes // source.itemsize != target.nbytes // target.itemsize:
            raise ShapeMismatchError(
                f"The target has {target.size} elements and the source {source.size}. "
                "Slice one of them to match."
            )
        copy(target, source, NON_BLOCKING if non_blocking else 0)

    def pin(self, device: DeviceLike) -> Storage:
        """Return a host copy page-locked for that device's backend, or `self` if it already is.

        Where the backend cannot pin, the copy is ordinary memory.
        """
        view, context = self._view, get_context(device)
        pinned_for = view.allocation.block.pinned_for
        if pinned_for is not None and pinned_for.backend is context.backend:
            return self
        return storage_of(duplicate(view, host_context(), view.dtype, 0, context))

    def native(
        self, *, write: bool, timeout: float | None = None
    ) -> AbstractContextManager[NativeView]:
        """Hold a guard for a `with` block, and give it the backend's own buffer and stream.

        Work queued on that stream inside the block is ordered with all other use of the window.
        """
        return native_scope(self._view, bool(write), timeout)

    def _like(self, view: StridedView) -> Storage:
        return storage_of(view)

    def _kind(self) -> tuple[object, ...]:
        return ("storage",)


def require_aligned(view: StridedView, dtype: DType) -> None:
    """Raise unless the bytes of `view` start and end where elements of `dtype` may."""
    if view.start % dtype.itemsize or view.nbytes % dtype.itemsize:
        raise ShapeMismatchError(
            f"{view.nbytes} bytes at byte offset {view.start} cannot be viewed as {dtype}: "
            f"both must divide by {dtype.itemsize}."
        )
    allocation = view.allocation
    is_imported = allocation.block.external and view.nbytes
    if is_imported and allocation.position()[1] % alignment_of(dtype, allocation.context):
        raise ShapeMismatchError(f"The memory is not aligned for {dtype}. View a clone().")


def storage_of(view: StridedView) -> Storage:
    """Make a Storage of a flat view."""
    kind = Storage  # Typed in the `.pxd` file, so that Cython allocates it directly.
    storage = kind.__new__(kind)
    storage._view = view
    storage._counter = view.allocation.token()
    return storage
