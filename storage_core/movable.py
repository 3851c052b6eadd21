"""Copying and moving, written once for Storage and Tensor."""

from __future__ import annotations

from typing import Any, Self, SupportsIndex

import numpy as np

from storage_core import dtypes, transfer
from storage_core.device import DeviceLike
from storage_core.dtypes import DType, DTypeLike
from storage_core.errors import InvalidArgumentError
from storage_core.interop.exportable import Exportable
from storage_core.memory.allocation import Allocation
from storage_core.memory.place import find
from storage_core.sizes import as_size
from storage_core.transfer.routes import Mode


class Movable(Exportable):
    """Elements that can be copied to any device and dtype."""

    __slots__ = ()

    def _like(self, allocation: Allocation, dtype: DType) -> Self:
        """Return an object of this shape on a new allocation, in which the elements are packed."""
        raise NotImplementedError

    def clone(self) -> Self:
        """Return an independent, writable, contiguous copy, made on the device."""
        region = self._region()
        allocation = transfer.duplicate(region, region.allocation.place, region.dtype)
        return self._like(allocation, region.dtype)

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
        region = self._region()
        place = region.allocation.place if device is None else find(device)
        wanted = region.dtype if dtype is None else dtypes.resolve(dtype)
        if place is region.allocation.place and wanted is region.dtype and not copy:
            return self
        mode = Mode.NON_BLOCKING if non_blocking else Mode.BLOCKING
        return self._like(transfer.duplicate(region, place, wanted, mode), wanted)

    def cpu(self) -> Self:
        """Short for `to("cpu")`."""
        return self.to("cpu")

    def cuda(self, index: int = 0) -> Self:
        """Short for `to(f"cuda:{index}")`."""
        return self.to(f"cuda:{as_size(index, 'index')}")

    def __deepcopy__(self, memo: object) -> Self:
        return self.clone()

    # These two hooks can only be methods, and their work belongs to the layers above.

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        from storage_core import pickles

        return pickles.reduce(self, int(protocol))

    def __dask_tokenize__(self) -> tuple[object, ...]:
        from storage_core.sharing import dask_hooks

        return dask_hooks.token_of(self)


def check_copy(copy: object) -> None:
    if copy is not None and not isinstance(copy, bool | np.bool_):
        raise InvalidArgumentError(f"copy must be None, True or False, not {copy!r}.")
