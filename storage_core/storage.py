"""Storage: a flat, typed window on one allocation."""

from __future__ import annotations

import builtins
import sys
from contextlib import AbstractContextManager
from typing import Any, NoReturn

from storage_core import access, dtypes, printing, transfer
from storage_core.access import NativeView
from storage_core.device import Device, DeviceLike
from storage_core.dtypes import DType, DTypeLike, NDArray
from storage_core.errors import InvalidArgumentError, OutOfBoundsError, ShapeMismatchError
from storage_core.indexing import clamp
from storage_core.interop.admission import alignment_of
from storage_core.interop.sources import borrow, lets_go
from storage_core.memory.allocation import Allocation, Span
from storage_core.memory.place import find, host
from storage_core.memory.region import Region
from storage_core.movable import Movable
from storage_core.sizes import as_integer, as_size
from storage_core.transfer.routes import Mode

_new = object.__new__


class Storage(Movable):
    """Elements of one dtype in a row, on one device. Views share the memory and keep it alive.

    Make one with `empty`, `zeros`, `full`, `asstorage` or `from_native`.
    """

    __slots__ = ("__weakref__", "_allocation", "_count", "_dtype", "_readonly", "_start", "_tally")

    _allocation: Allocation
    _tally: object
    _start: int
    _count: int
    _dtype: DType
    _readonly: bool

    def __init__(self, *arguments: NoReturn, **keywords: NoReturn) -> None:
        raise InvalidArgumentError("Make a Storage with empty(), zeros(), full() or asstorage().")

    def __len__(self) -> int:
        return self._count

    def __repr__(self) -> str:
        flags = [name for name in ("is_pinned", "readonly") if getattr(self, name)]
        details = "".join(f", {name}=True" for name in flags)
        return f"Storage(len={self._count}, dtype={self._dtype}, device='{self.device}'{details})"

    def __str__(self) -> str:
        """Show the values as NumPy does or, if they cannot be had at once, the `repr`."""
        return printing.values_text(self._region()) or repr(self)

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return self._dtype

    @property
    def device(self) -> Device:
        """Where the memory is."""
        return self._allocation.place.device

    @property
    def nbytes(self) -> int:
        """The size of the window."""
        return self._count * self._dtype.itemsize

    @property
    def offset(self) -> int:
        """How many elements lie between the start of the allocation and the window."""
        return self._start // self._dtype.itemsize

    @property
    def is_cpu(self) -> bool:
        """Whether this is host memory."""
        return self._allocation.place.is_host

    @property
    def is_gpu(self) -> bool:
        """Whether the device is any but cpu and meta."""
        return not (self.is_cpu or self.is_meta)

    @property
    def is_meta(self) -> bool:
        """Whether this has a length and a dtype but no memory."""
        return self._allocation.place.is_meta

    @property
    def is_pinned(self) -> bool:
        """Whether this is host memory that a backend has page-locked for us."""
        return self._allocation.block.pinned_for is not None

    @property
    def readonly(self) -> bool:
        """Whether writing is refused. Views inherit this."""
        return self._readonly

    @property
    def ref_count(self) -> int:
        """How many Storage objects, Tensors and exports hold the allocation."""
        # The allocation and this call hold the other two references.
        return sys.getrefcount(self._tally) - 2

    @property
    def is_unique(self) -> bool:
        """Whether nothing else can see the memory: no view, export, importer or other process."""
        return self.ref_count == 1 and not self._allocation.block.foreign

    def slice(self, offset: int, length: int) -> Storage:
        """Return a view of `length` elements from `offset` on. Out of range raises."""
        if type(offset) is not int or type(length) is not int or offset < 0 or length < 0:
            offset, length = as_integer(offset, "offset"), as_size(length, "length")
            if offset < 0:
                raise self._outside(offset, length)
        if offset + length > self._count:
            raise self._outside(offset, length)
        # This is `window` written out, since one more call would cost a fifth of the whole.
        view = _new(Storage)
        view._allocation = self._allocation
        view._tally = self._tally
        view._dtype = dtype = self._dtype
        view._start = self._start + offset * dtype.itemsize
        view._count = length
        view._readonly = self._readonly
        return view

    def __getitem__(self, key: builtins.slice) -> Storage:
        if type(key) is slice:
            chosen = clamp(key, self._count)
            if chosen.step == 1:
                return self.slice(chosen.start, len(chosen))
        raise InvalidArgumentError(
            f"A Storage takes slices with step 1, such as s[2:5], not {key!r}. "
            "Read values with tolist(), or use a Tensor for steps."
        )

    def view(self, dtype: DTypeLike | None = None) -> Storage:
        """Return another handle on the same bytes, reinterpreted if `dtype` is given."""
        allocation = self._allocation
        wanted = self._dtype if dtype is None else dtypes.resolve(dtype)
        if self._start % wanted.itemsize or self.nbytes % wanted.itemsize:
            raise ShapeMismatchError(
                f"{self.nbytes} bytes at byte offset {self._start} cannot be viewed as {wanted}: "
                f"both must divide by {wanted.itemsize}."
            )
        imported = wanted is not self._dtype and allocation.block.foreign and self._count
        if imported and allocation.position()[1] % alignment_of(wanted, allocation.place):
            raise ShapeMismatchError(f"The memory is not aligned for {wanted}. View a clone().")
        count = self.nbytes // wanted.itemsize
        return window(allocation, self._start, count, wanted, self._readonly)

    def __copy__(self) -> Storage:
        return self.view()

    def clone(self) -> Storage:
        """Return an independent, writable copy of the window, made on the device."""
        allocation = transfer.clone(self._span())
        if allocation is None:
            return super().clone()
        return window(allocation, 0, self._count, self._dtype, False)

    @lets_go
    def copy_from(self, src: object, *, non_blocking: bool = False) -> None:
        """Overwrite the elements with `src`, which has the same length and dtype.

        `src` is any data, on any device. If the two overlap, this acts like memmove.
        """
        if self._readonly:
            self._region().require_writable()
        mode = Mode.NON_BLOCKING if non_blocking else Mode.BLOCKING
        transfer.assign(self._span(), self._dtype, borrow(src, self._dtype).region, mode)

    def fill(self, value: complex) -> None:
        """Set every element to `value`, on the device."""
        if self._readonly:
            self._region().require_writable()
        transfer.fill(self._span(), dtypes.pattern_of(value, self._dtype))

    def pin(self, device: DeviceLike) -> Storage:
        """Return a host copy page-locked for that device's backend, or `self` if it already is.

        Where the backend cannot pin, the copy is ordinary memory.
        """
        place, locker = find(device), self._allocation.block.pinned_for
        if locker is not None and locker.backend is place.engine.backend:
            return self
        pinned = transfer.duplicate(self._region(), host(), self._dtype, pinned_for=place)
        return self._like(pinned, self._dtype)

    def tolist(self) -> list[Any]:
        """Return the values as Python numbers, from any device."""
        values: list[Any] = self.to_numpy().tolist()
        return values

    def reading(self, *, timeout: float | None = None) -> AbstractContextManager[NDArray]:
        """Hold a read guard for a `with` block, and give it a read-only array. cpu only."""
        return access.guarded_array(self._region(), False, timeout)

    def writing(self, *, timeout: float | None = None) -> AbstractContextManager[NDArray]:
        """Hold a write guard for a `with` block, and give it an array. cpu only."""
        return access.guarded_array(self._region(), True, timeout)

    def native(
        self, *, write: bool, timeout: float | None = None
    ) -> AbstractContextManager[NativeView]:
        """Hold a guard for a `with` block, and give it the backend's own buffer and stream.

        Work queued on that stream inside the block is ordered with all other use of the window.
        """
        return access.guarded_native(self._region(), write, timeout)

    def _span(self) -> Span:
        return Span(self._allocation, self._start, self._count * self._dtype.itemsize)

    def _region(self) -> Region:
        return Region(
            self._allocation, self._start, self._dtype, (self._count,), (1,), self._readonly
        )

    def _like(self, allocation: Allocation, dtype: DType) -> Storage:
        return window(allocation, 0, self._count, dtype, False)

    def _outside(self, offset: int, length: int) -> OutOfBoundsError:
        return OutOfBoundsError(
            f"{length} elements from offset {offset} do not fit in a storage of {self._count}."
        )


def window(allocation: Allocation, start: int, count: int, dtype: DType, readonly: bool) -> Storage:
    """Make a Storage of `count` elements from byte `start` on, which the caller has checked."""
    storage = _new(Storage)
    storage._allocation = allocation
    storage._tally = allocation.tally
    storage._start = start
    storage._count = count
    storage._dtype = dtype
    storage._readonly = readonly
    return storage
