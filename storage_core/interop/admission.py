"""The one door for memory that we did not allocate.

Byte order, alignment, extent and writability are checked here, in Python integers.
"""

from __future__ import annotations

import math
import sys
from typing import Any, NamedTuple

import numpy as np

from storage_core import dtypes, layout
from storage_core.dtypes import DType, NDArray
from storage_core.errors import (
    InvalidArgumentError,
    OutOfBoundsError,
    OutOfMemoryError,
    UnsupportedDTypeError,
)
from storage_core.interop import exports
from storage_core.layout import Axes
from storage_core.memory.allocation import address_of, wrap_foreign
from storage_core.memory.place import Place, host
from storage_core.memory.region import Region
from storage_core.sizes import format_bytes


class Foreign(NamedTuple):
    """Someone else's description of their memory.

    Attributes:
        buffer: The address of the first element or, with a `byte_offset`, a native buffer.
        strides: In bytes, or None for C order.
        owner: What keeps the memory alive.
    """

    place: Place
    buffer: object
    dtype: DType
    shape: Axes
    strides: Axes | None
    readonly: bool
    owner: object
    byte_offset: int | None = None


class Source(NamedTuple):
    """Data that we can read. With an `obstacle` to sharing, the region is a temporary copy."""

    region: Region
    obstacle: str | None = None


def admit(foreign: Foreign) -> Source:
    place, buffer, raw_dtype, shape, strides, readonly, owner, first = foreign
    dtype = dtypes.resolve(raw_dtype if raw_dtype.isnative else raw_dtype.newbyteorder())
    itemsize = dtype.itemsize
    packed = tuple(stride * itemsize for stride in layout.c_strides(shape))
    if len(shape) != len(strides or packed) or min(shape, default=0) < 0:
        raise InvalidArgumentError(f"Shape {shape} and strides {strides} describe no array.")
    if 0 in shape:
        nothing = wrap_foreign(place, None, 0, owner)
        return Source(Region(nothing, 0, dtype, shape, layout.c_strides(shape), readonly))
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

    obstacle = _obstacle(place, raw_dtype, strides, first, address or 0)
    steps = tuple(stride // itemsize for stride in strides)
    if address is not None and obstacle is None:
        ours = exports.recall(place, address, nbytes, owner)
        if ours is not None and (address - ours[1]) % itemsize == 0:
            start = address - ours[1] + first
            return Source(Region(ours[0], start, dtype, shape, steps, readonly or ours[2]))

    if place.is_host:
        buffer = _host_bytes(buffer, address, nbytes, readonly, owner)
        readonly = readonly or buffer.readonly
    allocation = wrap_foreign(place, buffer, nbytes, owner)
    if place.is_host:
        allocation.block.address = address
    if address is None:
        obstacle = _obstacle(place, raw_dtype, strides, first, allocation.position()[1])
    if obstacle is None:
        return Source(Region(allocation, first, dtype, shape, steps, readonly))
    if not place.is_host:
        raise InvalidArgumentError(f"The memory on {place.device} cannot be used: {obstacle}.")
    misfit = np.ndarray(shape, raw_dtype, allocation.memory(), first, strides)
    repaired = new_array(shape, dtype)
    repaired[...] = misfit
    return Source(admit_array(repaired).region, obstacle)


def admit_array(array: NDArray) -> Source:
    address, readonly = address_of(array), not array.flags.writeable
    return admit(Foreign(host(), address, array.dtype, array.shape, array.strides, readonly, array))


def new_array(shape: Axes, dtype: DType) -> NDArray:
    """Allocate an array that belongs to NumPy and to no pool."""
    try:
        return np.empty(shape, dtype)
    except (MemoryError, ValueError) as error:
        size = format_bytes(math.prod(shape) * dtype.itemsize)
        raise OutOfMemoryError(f"The host has no room for a copy of {size}.") from error


def alignment_of(dtype: DType, place: Place) -> int:
    """The host aligns a complex number like its parts, and devices like the whole."""
    return dtype.alignment if place.is_host else dtype.itemsize


def _obstacle(place: Place, dtype: DType, strides: Axes, first: int, base: int) -> str | None:
    if not dtype.isnative:
        return "its byte order is not this machine's"
    if any(step % dtype.itemsize for step in (first, *strides)):
        return f"its offset or strides are not multiples of the {dtype.itemsize} bytes of {dtype}"
    if base % alignment_of(dtype, place):
        return f"it is not aligned for {dtype}"
    return None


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
        return np.asarray(exports.Lender(interface, owner)).data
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
