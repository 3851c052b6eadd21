"""The pickle format of Storage, Tensor and Device, which docs/processes.md describes.

Pickles are stored data, and each names `storage_core.pickles.rebuild`. That name never changes,
and the function reads every version that was ever written.
"""

from __future__ import annotations

import copyreg
import inspect
from collections.abc import Iterator
from pickle import PickleBuffer
from typing import Any, SupportsIndex

from storage_core._api.array import BaseArray
from storage_core._api.storage import Storage, storage_of
from storage_core._api.tensor import Tensor
from storage_core._base import dtypes, layout
from storage_core._base.device import Device
from storage_core._base.dtypes import DType
from storage_core._base.layout import Axes
from storage_core._copy.operations import duplicate
from storage_core._device.context import DeviceContext
from storage_core._interop.exportable import to_bytes
from storage_core._interop.external import External, alignment_of, wrap_external
from storage_core._interop.serial import host_bytes, is_in_place, stored_form
from storage_core._memory.view import BYTE, StridedView, flat_view
from storage_core._placement.access import Access
from storage_core._placement.allocating import allocate
from storage_core._placement.devices import get_context, host_context
from storage_core.errors import FileFormatError

__all__ = ["rebuild"]

VERSION = 1
_FIELD_COUNTS = {"device": 1, "storage": 5, "tensor": 9}


def rebuild(version: int, kind: str, *fields: Any) -> Device | Storage | Tensor:
    """Make the object that a pickle describes."""
    if version != VERSION or kind not in _FIELD_COUNTS:
        raise FileFormatError(
            f"The pickle holds a {kind!r} in format version {version!r}, and this storage-core "
            f"reads up to version {VERSION}. Upgrade storage-core."
        )
    if len(fields) != _FIELD_COUNTS[kind]:
        raise FileFormatError(
            f"The pickle is damaged: a {kind} has {_FIELD_COUNTS[kind]} fields, not {len(fields)}."
        )
    if kind == "device":
        return Device(*fields)
    device, dtype, count, readonly, data, *geometry = fields
    storage = _restore(get_context(device), dtypes.resolve(dtype), count, readonly, data)
    return storage if kind == "storage" else tensor_over(storage, *geometry)


def tensor_over(
    storage: Storage, shape: Axes, strides: Axes, offset: int, requires_grad: bool
) -> Tensor:
    return Tensor(storage, shape, strides, offset, requires_grad=requires_grad)


def _reduce_device(device: Device) -> tuple[Any, ...]:
    return rebuild, (VERSION, "device", str(device))


def reduce(source: BaseArray, protocol: SupportsIndex) -> tuple[Any, ...]:
    """Return what `__reduce_ex__` does for a Storage or a Tensor."""
    view, protocol = source._view, int(protocol)
    stored, strides = stored_form(view)
    context = view.allocation.context
    data: PickleBuffer | bytes | bytearray | None = None
    guard = None
    if not context.is_meta:
        if protocol < 3 and not stored.nbytes:
            # These protocols write b"" as a call of `bytes`, which torch's `weights_only` refuses.
            data = bytearray()
        elif protocol < 5 or stored.nbytes <= 1:
            # Python shares such short bytes objects, and the pickler written in Python fails an
            # assertion when two buffers turn into the same one.
            data = to_bytes(stored)
        elif _pickler_is_in_python():
            # If it failed, the frames of its exception would keep a guard, so it gets a copy.
            data = PickleBuffer(host_bytes(stored, copy=True).obj)
        else:
            if is_in_place(stored):
                guard = _guarding(stored)
                next(guard)
            # The array itself: CPython can crash collecting a memoryview that is still exported.
            data = PickleBuffer(host_bytes(stored).obj)
    fields = (str(context.device), dtypes.name_of(view.dtype), stored.size, view.readonly, data)
    if isinstance(source, Tensor):
        offset = -layout.extent(view.shape, strides)[0]
        geometry = (view.shape, strides, offset, source.requires_grad)
        return rebuild, (VERSION, "tensor", *fields, *geometry), None, guard
    return rebuild, (VERSION, "storage", *fields), None, guard


def _pickler_is_in_python() -> bool:
    """Say whether the caller is the pickler written in Python, on which joblib and dill build."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "save" and frame.f_globals.get("__name__") == "pickle":
            return True
        frame = frame.f_back
    return False


def _guarding(view: StridedView) -> Iterator[None]:
    """Hold a read guard from the first step to the second.

    A pickler reads the buffer only after `reduce` has returned. It then asks for the object's list
    items, of which this yields none, so the guard lasts exactly as long as the reading.
    """
    access = Access((view,), ())
    try:
        access.begin()
        yield
    finally:
        access.end()


def _restore(
    context: DeviceContext, dtype: DType, count: int, readonly: bool, data: Any
) -> Storage:
    nbytes = count * dtype.itemsize
    if context.is_meta:
        return storage_of(flat_view(allocate(context, nbytes), 0, count, dtype, readonly))
    if data is None:
        raise FileFormatError(f"The pickle is damaged: it has no bytes for {context.device}.")
    buffer = PickleBuffer(data).raw()
    if buffer.nbytes != nbytes:
        raise FileFormatError(
            f"The pickle describes {count} elements of {dtype}, which is {nbytes} bytes, but its "
            f"buffer has {buffer.nbytes}. Pass loads() the buffers from dumps(), in their order."
        )
    external = External(host_context(), buffer, BYTE, (nbytes,), None, buffer.readonly, None, 0)
    view = wrap_external(external)[0]
    usable = context.is_host and nbytes and (readonly or not buffer.readonly)
    if not usable or view.allocation.address() % alignment_of(dtype, context):
        view = duplicate(view, context, BYTE)
    return storage_of(flat_view(view.allocation, 0, count, dtype, readonly))


# Registered from here, so that the classes need not import this module, which imports them.
copyreg.pickle(Device, _reduce_device)
BaseArray.__reduce_ex__ = reduce  # type: ignore[method-assign, assignment]
