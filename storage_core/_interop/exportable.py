# cython: binding=True
"""The ways out of a Storage or a Tensor, written once for both."""

from __future__ import annotations

from typing import Any

import numpy as np

from storage_core._base import cython, dtypes
from storage_core._base.dtypes import DTypeLike, NDArray
from storage_core._copy.operations import copy as copy_elements
from storage_core._interop import addresses, cuda_array, dlpack
from storage_core._interop.arrays import to_array
from storage_core._interop.external import new_array, wrap_array
from storage_core._memory.view import StridedView
from storage_core._placement.access import while_reading
from storage_core._placement.devices import host_context
from storage_core._placement.spilling import is_spilled
from storage_core.errors import CopyRequiredError, DTypeMismatchError


@cython.cclass
class Exportable:
    """Elements that other libraries can read. Only `to_numpy` and `tobytes` download unasked."""

    __slots__ = ("__weakref__", "_counter", "_view")

    _view: StridedView
    _counter: object  # The allocation's, which makes this object count in `ref_count`.

    def numpy(self, dtype: DTypeLike | None = None) -> NDArray:
        """Return the same memory as an array, which is unguarded and keeps it alive. cpu only.

        Args:
            dtype: The dtype that the caller expects. Another raises `DTypeMismatchError`.
        """
        view = self._view
        if dtype is not None and (expected := dtypes.resolve(dtype)) != view.dtype:
            raise DTypeMismatchError(
                f"Expected {expected}, but the data is {view.dtype}. "
                "Convert with to(dtype=...), or reinterpret with view().",
                expected=expected,
                got=view.dtype,
            )
        return to_array(view)

    def to_numpy(self) -> NDArray:
        """Return an independent copy on the host, from any device."""
        return to_numpy(self._view)

    def tobytes(self) -> bytes:
        """Return the bytes of the elements in logical order, from any device."""
        return to_bytes(self._view)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray:
        view = self._view
        view.require_host()
        # NumPy may ask for any of its dtypes, such as object, and not only for ours.
        wanted = dtype if isinstance(dtype, np.dtype) else dtypes.resolve(dtype or view.dtype)
        if wanted == view.dtype:
            return self.to_numpy() if copy else self.numpy()
        if copy is not None and not copy:
            raise CopyRequiredError(f"Converting {view.dtype} to {wanted} needs a copy.")
        if not wanted.hasobject:
            dtypes.check_conversion(view.dtype, wanted)
        return self.to_numpy().astype(wanted)

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        return dlpack.export(self._view, stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        view = self._view
        view.require_values()
        return addresses.dl_device(view.allocation.context)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return cuda_array.export(self._view)


def to_numpy(view: StridedView) -> NDArray:
    view.require_values()
    array = new_array(view.shape, view.dtype)
    copy_elements(wrap_array(array)[0], view)
    return array


def to_bytes(view: StridedView) -> bytes:
    call = host_context().call  # If the host is full, this empties our caches and tries again.
    if view.allocation.context.is_host and view.is_contiguous and not is_spilled(view.allocation):
        return while_reading(view, lambda: call(to_array(view.with_readonly(True)).tobytes))
    return call(to_numpy(view).tobytes)
