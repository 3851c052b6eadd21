"""Version 3 of the CUDA array interface, in both directions."""

from __future__ import annotations

from typing import Any

import numpy as np

from storage_core import dtypes
from storage_core.errors import CopyRequiredError, InvalidArgumentError
from storage_core.indexing import as_axes
from storage_core.interop import addresses, exports
from storage_core.interop.admission import Foreign, Source, admit
from storage_core.memory.place import find
from storage_core.memory.region import Region
from storage_core.sizes import as_size


def export(region: Region) -> dict[str, Any]:
    place = region.allocation.place
    if place.dlpack is None or addresses.dl_device(place)[0] != addresses.CUDA:
        # `hasattr` is how consumers ask.
        raise AttributeError(f"Memory on {place.device} has no __cuda_array_interface__.")
    if region.runs_backwards:
        raise CopyRequiredError("Negative strides are never exported. Call contiguous() first.")
    # The stream that we name must outlive the export, as only the default one is sure to.
    queue = place.engine.default
    interface = exports.describe(region, addresses.lend(region, queue))
    if not region.size:
        interface["data"] = 0, region.readonly
    return {**interface, "stream": addresses.stream_number(queue, place)}


def borrow(producer: object, interface: Any) -> Source:
    try:
        address, readonly = interface["data"]
        dtype, shape = np.dtype(interface["typestr"]), as_axes(interface["shape"], "shape")
        strides, stream = interface.get("strides"), interface.get("stream")
    except (KeyError, TypeError, ValueError) as error:
        raise InvalidArgumentError(f"The CUDA array interface is malformed: {error!r}.") from error
    if interface.get("mask") is not None:
        raise InvalidArgumentError("The CUDA array has a mask. Apply it or drop it first.")
    if dtype.kind == "V":
        # The interface has no name for bfloat16 and float8, but the producer's dtype has.
        dtype = dtypes.resolve(getattr(producer, "dtype", dtype))
    address = as_size(address or 0, "The address")
    place = addresses.place_of((addresses.CUDA, 0))
    if 0 not in shape:
        assert place.dlpack is not None
        place = find(f"{place.device.kind}:{place.engine.offer(place.dlpack.index_of, address)}")
    queue = None if stream is None else addresses.numbered_queue(place, stream)
    strides = None if strides is None else as_axes(strides, "strides")
    source = admit(Foreign(place, address, dtype, shape, strides, bool(readonly), producer))
    addresses.receive(source.region, queue)
    return source
