# cython: binding=True
"""BaseArray: copying, moving and filling, written once for Storage and Tensor."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from numbers import Number
from typing import Any, Self

import numpy as np

from storage_core._api.scopes import array_scope
from storage_core._api.writes import SCALARS
from storage_core._base import cython
from storage_core._base.device import Device, DeviceLike
from storage_core._base.dtypes import DType, DTypeLike, NDArray, pattern_of, resolve
from storage_core._base.sizes import as_size
from storage_core._copy.operations import duplicate, fill
from storage_core._copy.routes import NON_BLOCKING
from storage_core._interop import printing, serial
from storage_core._interop.exportable import Exportable
from storage_core._memory.view import StridedView
from storage_core._placement.devices import get_context
from storage_core._placement.spilling import is_spilled
from storage_core.errors import InvalidArgumentError


class UnsupportedOperationError(InvalidArgumentError, TypeError):
    """Also a TypeError, which is how Python and NumPy learn that an object lacks an operation."""


class BaseArray(Exportable):
    """Elements that can be copied to any device and dtype. `pickles` adds `__reduce_ex__`."""

    __slots__ = ()

    def __str__(self) -> str:
        """Show the values as NumPy does or, if they cannot be had at once, the `repr`."""
        return printing.values_text(self._view) or repr(self)

    def __eq__(self, other: object) -> bool:
        """Refuse to compare with other data, where an answer by identity would mislead."""
        if other is self:
            return True
        is_data = isinstance(other, Number | Sequence) or hasattr(type(other), "__array__")
        if is_data and not isinstance(other, str):
            raise UnsupportedOperationError(
                f"A {type(self).__name__} does not compare values. Compare its to_numpy(), "
                "or use `is` to ask for the same object."
            )
        return NotImplemented

    __hash__ = object.__hash__

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return self._view.dtype

    @property
    def device(self) -> Device:
        """Where the memory is."""
        return self._view.allocation.context.device

    @property
    def nbytes(self) -> int:
        """The number of elements times their size."""
        return self._view.nbytes

    @property
    def readonly(self) -> bool:
        """Whether writing is refused. Views inherit this."""
        return self._view.readonly

    @property
    def is_spilled(self) -> bool:
        """Whether the allocation has left its device. A use brings it back if it has to."""
        return is_spilled(self._view.allocation)

    def __setitem__(self, key: Any, value: object) -> None:
        """Fill `self[key]` with a Python or NumPy scalar, or copy any other data into it."""
        if not isinstance(value, Exportable) and isinstance(value, SCALARS):  # The first is quick.
            self[key].fill(value)  # type: ignore[index]
        else:
            self[key].copy_from(value)  # type: ignore[index]

    @cython.locals(self=Exportable)
    def fill(self, value: complex) -> None:
        """Set every element to `value`, on the device. No byte between them changes."""
        view = self._view
        view.require_writable()
        fill(view, pattern_of(value, view.dtype))

    def tolist(self) -> Any:
        """Return the values as Python numbers, in a list for each axis, from any device."""
        return self.to_numpy().tolist()

    def reading(self, *, timeout: float | None = None) -> AbstractContextManager[NDArray]:
        """Hold a read guard for a `with` block, and give it a read-only array. cpu only."""
        return array_scope(self._view, False, timeout)

    def writing(self, *, timeout: float | None = None) -> AbstractContextManager[NDArray]:
        """Hold a write guard for a `with` block, and give it an array. cpu only."""
        return array_scope(self._view, True, timeout)

    @cython.locals(self=Exportable)
    def clone(self) -> Self:
        """Return an independent, writable, contiguous copy, made on the device."""
        view = self._view
        return self._like(duplicate(view, view.allocation.context, view.dtype))

    @cython.locals(self=Exportable)
    def to(
        self,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
        *,
        non_blocking: bool = False,
        copy: bool = False,
    ) -> Self:
        """Return the values on `device` as `dtype`: `self` if nothing changes, or else a copy.

        Args:
            device: Where to, or None to stay.
            dtype: What to convert to, or None to keep the dtype.
            non_blocking: Return while a copy from or to the host may still be running. Later
                calls on either end are ordered after it.
            copy: Copy even if nothing changes.
        """
        view = self._view
        context = view.allocation.context if device is None else get_context(device)
        wanted = view.dtype if dtype is None else resolve(dtype)
        if context is view.allocation.context and wanted is view.dtype and not copy:
            return self
        return self._like(duplicate(view, context, wanted, NON_BLOCKING if non_blocking else 0))

    def cpu(self) -> Self:
        """Short for `to("cpu")`."""
        return self.to("cpu")

    def cuda(self, index: int = 0) -> Self:
        """Short for `to(f"cuda:{index}")`."""
        return self.to(f"cuda:{as_size(index, 'index')}")

    def __deepcopy__(self, memo: object) -> Self:
        return self.clone()

    def __dask_tokenize__(self) -> tuple[object, ...]:
        return "storage_core", *self._kind(), *serial.fingerprint(self._view)

    def _like(self, view: StridedView) -> Self:
        """Return an object of this kind over a copy of its elements."""
        raise NotImplementedError

    def _kind(self) -> tuple[object, ...]:
        """Say what, besides its elements, sets this object apart."""
        raise NotImplementedError


def check_copy(copy: object) -> None:
    if copy is not None and not isinstance(copy, bool | np.bool_):
        raise InvalidArgumentError(f"copy must be None, True or False, not {copy!r}.")
