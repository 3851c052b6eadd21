"""Checks and wraps memory that users hand us. Nothing else may make a view of such memory.

Byte order, alignment, extent and writability are checked here, in Python integers.
"""

from __future__ import annotations

import math
import sys
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy import ndarray

from storage_core._base import dtypes, layout
from storage_core._base.dtypes import DType, NDArray, is_extended, known_dtype
from storage_core._base.layout import Axes
from storage_core._base.sizes import format_bytes
from storage_core._device.context import DeviceContext
from storage_core._interop import export_index
from storage_core._interop.arrays import ArrayInterface
from storage_core._memory.allocation import address_of, adopt
from storage_core._memory.view import StridedView, packed_view, strided_view
from storage_core._placement.devices import host_context
from storage_core.errors import (
    BackendError,
    InvalidArgumentError,
    OutOfBoundsError,
    OutOfMemoryError,
    UnsupportedDTypeError,
)


class External(NamedTuple):
    """Someone else's description of their memory.

    Attributes:
        buffer: The address of the first element or, with a `byte_offset`, a native buffer.
        strides: In bytes, or None for C order.
        owner: What keeps the memory alive.
    """

    context: DeviceContext
    buffer: object
    dtype: DType
    shape: Axes
    strides: Axes | None
    readonly: bool
    owner: object
    byte_offset: int | None = None


Imported: TypeAlias = tuple[StridedView, str | None]
"""Data that we can read, and what prevented sharing it if the view is of a temporary copy."""


def wrap_external(external: External) -> Imported:
    context, buffer, raw_dtype, shape, strides, readonly, owner, first = external
    dtype = dtypes.resolve(raw_dtype if raw_dtype.isnative else raw_dtype.newbyteorder())
    itemsize = dtype.itemsize
    packed = tuple(stride * itemsize for stride in layout.c_strides(shape))
    if len(shape) != len(strides or packed) or min(shape, default=0) < 0:
        raise InvalidArgumentError(f"Shape {shape} and strides {strides} describe no array.")
    if 0 in shape:
        nothing = adopt(context, None, 0, owner)
        return packed_view(nothing, 0, 0, dtype, shape, readonly), None
    # The stride of an axis of length 1 means nothing, and producers put anything there.
    strides = tuple(
        s if n > 1 else p for n, s, p in zip(shape, strides or packed, packed, strict=True)
    )
    low, high = layout.extent(shape, strides)
    address = None
    if first is None:
        assert isinstance(buffer, int)
        buffer = address = buffer + low
        first = -low
    nbytes = first + high - 1 + itemsize
    too_large = max(nbytes, math.prod(shape) * itemsize) > sys.maxsize
    if too_large or (address is not None and not 0 < address <= 2**64 - nbytes):
        where = "" if address is None else f" at address {address + first:#x}"
        raise OutOfBoundsError(
            f"Shape {shape} with byte strides {strides}{where} lies outside all memory."
        )

    obstacle = _obstacle(context, raw_dtype, strides, first, address or 0)
    steps = tuple(stride // itemsize for stride in strides)
    if address is not None and obstacle is None:
        ours = export_index.recall(context, address, nbytes, owner)
        if ours is not None and (address - ours[1]) % itemsize == 0:
            start = address - ours[1] + first
            return strided_view(ours[0], start, dtype, shape, steps, readonly or ours[2]), None

    if context.is_host:
        buffer = _host_bytes(buffer, address, nbytes, readonly, owner)
        readonly = readonly or buffer.readonly
    allocation = adopt(context, buffer, nbytes, owner)
    if context.is_host:
        allocation.block.address = address
    if address is None:
        obstacle = _obstacle(context, raw_dtype, strides, first, allocation.position()[1])
    if obstacle is None:
        return strided_view(allocation, first, dtype, shape, steps, readonly), None
    if not context.is_host:
        raise InvalidArgumentError(f"The memory on {context.device} cannot be used: {obstacle}.")
    misfit = np.ndarray(shape, raw_dtype, allocation.memory(), first, strides)
    repaired = new_array(shape, dtype)
    repaired[...] = misfit
    return wrap_array(repaired)[0], obstacle


def wrap_array(array: NDArray) -> Imported:
    """Wrap a NumPy array. For a packed one, NumPy's own flags answer all the checks."""
    if type(array) is not ndarray:
        array = array.view(ndarray)  # A subclass may give its attributes other meanings.
    dtype, flags, size = known_dtype(array.dtype), array.flags, array.size
    is_packed = flags.c_contiguous and flags.aligned and size
    if dtype is not None and is_packed and (flags.owndata or export_index.is_original(array)):
        memory = _flat_bytes(array, dtype)
        allocation = adopt(host_context(), memory, len(memory), array)
        return packed_view(allocation, 0, size, dtype, array.shape, memory.readonly), None
    geometry = array.dtype, array.shape, array.strides
    address, readonly = address_of(array), not flags.writeable
    return wrap_external(External(host_context(), address, *geometry, readonly, array))


def new_array(shape: Axes, dtype: DType) -> NDArray:
    """Allocate an array that belongs to NumPy and to no pool."""
    try:
        return host_context().call(np.empty, shape, dtype)
    except (BackendError, OutOfMemoryError) as error:  # The first, if NumPy cannot index the size.
        size = format_bytes(math.prod(shape) * dtype.itemsize)
        raise OutOfMemoryError(f"The host has no room for a copy of {size}.") from error.__cause__


def alignment_of(dtype: DType, context: DeviceContext) -> int:
    """The host aligns a complex number like its parts, and devices like the whole."""
    return dtype.alignment if context.is_host else dtype.itemsize


def _obstacle(
    context: DeviceContext, dtype: DType, strides: Axes, first: int, base: int
) -> str | None:
    if not dtype.isnative:
        return "its byte order is not this machine's"
    if any(step % dtype.itemsize for step in (first, *strides)):
        return f"its offset or strides are not multiples of the {dtype.itemsize} bytes of {dtype}"
    if base % alignment_of(dtype, context):
        return f"it is not aligned for {dtype}"
    return None


def _flat_bytes(array: NDArray, dtype: DType) -> memoryview:
    if is_extended(dtype):  # The buffer protocol has no format for it.
        array = array.view(f"u{array.itemsize}")
    return array.data.cast("B")


def _host_bytes(
    buffer: Any, address: int | None, nbytes: int, readonly: bool, owner: object
) -> memoryview:
    """Return the flat bytes that a cpu backend adopts."""
    if address is not None:
        interface = {
            "version": 3,
            "data": (address, readonly),
            "typestr": "|u1",
            "shape": (nbytes,),
        }
        return np.asarray(ArrayInterface(interface, owner)).data
    if isinstance(buffer, np.ndarray):
        if buffer.dtype.hasobject:
            raise UnsupportedDTypeError("An array of objects holds references, not plain bytes.")
        if buffer.flags.c_contiguous:
            return buffer.reshape(-1).view(np.uint8).data
    try:
        return memoryview(buffer).cast("B")
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(
            f"A cpu buffer is a contiguous array or bytes-like object: {error}."
        ) from error
