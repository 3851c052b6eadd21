"""The pickle format of Storage, Tensor and Device, which docs/processes.md describes.

Pickles are stored data, and each names `storage_core.pickles.rebuild`. That name never changes,
and the function reads every version that was ever written.
"""

from __future__ import annotations

import pickle
import sys
from collections.abc import Iterator
from pickle import PickleBuffer
from types import FrameType
from typing import Any

import numpy as np

from storage_core import dtypes, layout, transfer
from storage_core.device import Device
from storage_core.dtypes import DType
from storage_core.errors import FileFormatError
from storage_core.interop.admission import Foreign, admit, alignment_of
from storage_core.layout import Axes
from storage_core.memory.allocation import allocate
from storage_core.memory.guards import Claim
from storage_core.memory.place import Place, find, host
from storage_core.memory.region import Region
from storage_core.movable import Movable
from storage_core.storage import Storage, window
from storage_core.tensor import Tensor, tensor_of

__all__ = ["rebuild"]

VERSION = 1
_PYTHON_SAVE = vars(pickle._Pickler)["save"].__code__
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
    storage = _restore(find(device), dtypes.resolve(dtype), count, readonly, data)
    return storage if kind == "storage" else tensor_over(storage, *geometry)


def tensor_over(
    storage: Storage, shape: Axes, strides: Axes, offset: int, requires_grad: bool
) -> Tensor:
    return Tensor(storage, shape, strides, offset, requires_grad=requires_grad)


def reduce_device(device: Device) -> tuple[Any, ...]:
    return rebuild, (VERSION, "device", str(device))


def reduce(source: Movable, protocol: int) -> tuple[Any, ...]:
    """Return what `__reduce_ex__` does for a Storage or a Tensor."""
    region = source._region()
    stored, strides = stored_form(region)
    place = region.allocation.place
    data: PickleBuffer | bytes | bytearray | None = None
    guard = None
    if not place.is_meta:
        if protocol < 3 and not stored.nbytes:
            # These protocols write b"" as a call of `bytes`, which torch's `weights_only` refuses.
            data = bytearray()
        elif protocol < 5 or stored.nbytes <= 1:
            # Python shares such short bytes objects, and the pickler written in Python fails an
            # assertion when two buffers turn into the same one.
            data = tensor_of(stored).tobytes()
        elif _pickler_is_in_python():
            # If it failed, the frames of its exception would keep a guard, so it gets a copy.
            data = PickleBuffer(host_bytes(stored, copy=True).obj)
        else:
            if _is_in_place(stored):
                guard = _guarding(stored)
                next(guard)
            # The array itself: CPython can crash collecting a memoryview that is still exported.
            data = PickleBuffer(host_bytes(stored).obj)
    fields = (str(place.device), dtypes.name_of(region.dtype), stored.size, region.readonly, data)
    if isinstance(source, Tensor):
        offset = -layout.extent(region.shape, strides)[0]
        geometry = (region.shape, strides, offset, source.requires_grad)
        return rebuild, (VERSION, "tensor", *fields, *geometry), None, guard
    return rebuild, (VERSION, "storage", *fields), None, guard


def stored_form(region: Region) -> tuple[Region, Axes]:
    """Return the elements that must travel, and the strides that show them as `region` again.

    Elements with no gaps between them stay in memory order, so a transpose needs no copy.
    An axis that only repeats them travels once.
    """
    axes = list(zip(region.shape, region.strides, strict=True))
    if not region.size:
        return region.at(0, (0,), (1,)), layout.c_strides(region.shape)
    shape = tuple(length if stride else 1 for length, stride in axes)
    if not layout.widest_gap(shape, region.strides):
        low, high = layout.extent(shape, region.strides)
        return region.at(low, (high - low,), (1,)), region.strides
    packed = zip(region.strides, layout.c_strides(shape), strict=True)
    return region.at(0, shape, region.strides), tuple(new if old else 0 for old, new in packed)


def host_bytes(region: Region, *, copy: bool = False) -> memoryview:
    """Return the elements' bytes in logical order: the memory itself if possible, or a copy."""
    tensor = tensor_of(region)
    array = tensor.numpy() if _is_in_place(region) and not copy else tensor.to_numpy()
    return array.reshape(-1).view(np.uint8).data


def _is_in_place(region: Region) -> bool:
    return region.allocation.place.is_host and region.is_contiguous


def _pickler_is_in_python() -> bool:
    """Say whether the caller is `pickle._Pickler`, on which joblib and dill build."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not _PYTHON_SAVE:
        frame = frame.f_back
    return frame is not None


def _guarding(region: Region) -> Iterator[None]:
    """Hold a read guard from the first step to the second.

    A pickler reads the buffer only after `reduce` has returned. It then asks for the object's list
    items, of which this yields none, so the guard lasts exactly as long as the reading.
    """
    with Claim(None, region.extent()):
        yield


def _restore(place: Place, dtype: DType, count: int, readonly: bool, data: Any) -> Storage:
    nbytes = count * dtype.itemsize
    if place.is_meta:
        return window(allocate(place, nbytes), 0, count, dtype, readonly)
    if data is None:
        raise FileFormatError(f"The pickle is damaged: it has no bytes for {place.device}.")
    buffer = PickleBuffer(data).raw()
    if buffer.nbytes != nbytes:
        raise FileFormatError(
            f"The pickle describes {count} elements of {dtype}, which is {nbytes} bytes, but its "
            f"buffer has {buffer.nbytes}. Pass loads() the buffers from dumps(), in their order."
        )
    byte = dtypes.resolve("uint8")
    region = admit(Foreign(host(), buffer, byte, (nbytes,), None, buffer.readonly, None, 0)).region
    allocation = region.allocation
    usable = place.is_host and nbytes and (readonly or not buffer.readonly)
    if not usable or allocation.address() % alignment_of(dtype, place):
        allocation = transfer.duplicate(region, place, byte)
    return window(allocation, 0, count, dtype, readonly)
