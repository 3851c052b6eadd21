"""The ways out of a Storage or a Tensor, written once for both."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from storage_core import dtypes, transfer
from storage_core.dtypes import DTypeLike, NDArray
from storage_core.errors import CopyRequiredError, DTypeMismatchError
from storage_core.interop import addresses, cuda_array, dlpack, exports
from storage_core.interop.admission import admit_array, new_array
from storage_core.memory.guards import Claim
from storage_core.memory.region import Region

_WANTS_FORMAT = 4  # PyBUF_FORMAT


class Exportable:
    """Elements that other libraries can read. Only `to_numpy` and `tobytes` download unasked."""

    __slots__ = ()

    def _region(self) -> Region:
        raise NotImplementedError

    def numpy(self, dtype: DTypeLike | None = None) -> NDArray:
        """Return the same memory as an array, which is unguarded and keeps it alive. cpu only.

        Args:
            dtype: The dtype that the caller expects. Another raises `DTypeMismatchError`.
        """
        region = self._region()
        if dtype is not None and (expected := dtypes.resolve(dtype)) != region.dtype:
            raise DTypeMismatchError(
                f"Expected {expected}, but the data is {region.dtype}. "
                "Convert with to(dtype=...), or reinterpret with view().",
                expected=expected,
                got=region.dtype,
            )
        return exports.to_array(region)

    def to_numpy(self) -> NDArray:
        """Return an independent copy on the host, from any device."""
        region = self._region()
        region.require_values()
        array = new_array(region.shape, region.dtype)
        transfer.assign(admit_array(array).region.extent(), region.dtype, region)
        return array

    def tobytes(self) -> bytes:
        """Return the bytes of the elements in logical order, from any device."""
        region = self._region()
        if not (region.allocation.place.is_host and region.is_contiguous):
            return self.to_numpy().tobytes()
        readable = region._replace(readonly=True)
        return Claim(None, region.extent()).run(lambda: exports.to_array(readable).tobytes())

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray:
        region = self._region()
        region.require_host()
        # NumPy may ask for any of its dtypes, such as object, and not only for ours.
        wanted = dtype if isinstance(dtype, np.dtype) else dtypes.resolve(dtype or region.dtype)
        if wanted == region.dtype:
            return self.to_numpy() if copy else self.numpy()
        if copy is not None and not copy:
            raise CopyRequiredError(f"Converting {region.dtype} to {wanted} needs a copy.")
        if not wanted.hasobject:
            dtypes.check_conversion(region.dtype, wanted)
        return self.to_numpy().astype(wanted)

    if sys.version_info >= (3, 12):

        def __buffer__(self, flags: int, /) -> memoryview:
            array = self.numpy()
            if not dtypes.is_extended(array.dtype):
                return array.data
            # NumPy tries this protocol first, and would take plain bytes for the real dtype.
            if flags & _WANTS_FORMAT or not array.flags.c_contiguous:
                raise CopyRequiredError(
                    f"The buffer protocol has no format for {array.dtype}. "
                    'Use view("uint8") of a Storage, or numpy().'
                )
            return array.reshape(-1).view(np.uint8).data

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        return dlpack.export(self._region(), stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        region = self._region()
        region.require_values()
        return addresses.dl_device(region.allocation.place)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return cuda_array.export(self._region())
