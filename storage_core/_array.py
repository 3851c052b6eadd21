# cython: binding=True
"""BaseArray: copying, moving and filling, written once for Storage and Tensor."""

from __future__ import annotations

from typing import Self

import numpy as np

from storage_core._base.device import Device, DeviceLike
from storage_core._base.dtypes import DType, DTypeLike, resolve
from storage_core._base.sizes import as_size
from storage_core._copy.operations import duplicate
from storage_core._copy.routes import NON_BLOCKING
from storage_core._interop import printing, serial
from storage_core._interop.exportable import Exportable
from storage_core._memory.devices import get_context
from storage_core._memory.view import StridedView
from storage_core.errors import InvalidArgumentError


class BaseArray(Exportable):
    """Elements that can be copied to any device and dtype. `pickles` adds `__reduce_ex__`."""

    __slots__ = ()

    def __str__(self) -> str:
        """Show the values as NumPy does or, if they cannot be had at once, the `repr`."""
        return printing.values_text(self._view) or repr(self)

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return self._view.dtype

    @property
    def device(self) -> Device:
        """Where the memory is."""
        return self._view.allocation.context.device

    def clone(self) -> Self:
        """Return an independent, writable, contiguous copy, made on the device."""
        view = self._view
        return self._like(duplicate(view, view.allocation.context, view.dtype))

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
