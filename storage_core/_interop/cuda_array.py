"""Version 3 of the CUDA array interface, in both directions."""

from __future__ import annotations

from typing import Any

import numpy as np

from storage_core._base import dtypes
from storage_core._base.indexing import as_axes
from storage_core._base.sizes import as_size
from storage_core._interop import addresses
from storage_core._interop.external import External, Imported, wrap_external
from storage_core._memory.view import StridedView
from storage_core._placement.devices import get_context
from storage_core.errors import CopyRequiredError, InvalidArgumentError


def export(view: StridedView) -> dict[str, Any]:
    context = view.allocation.context
    if context.dlpack is None or addresses.dl_device(context)[0] != addresses.CUDA:
        # `hasattr` is how consumers ask.
        raise AttributeError(f"Memory on {context.device} has no __cuda_array_interface__.")
    if view.runs_backwards:
        raise CopyRequiredError("Negative strides are never exported. Call contiguous() first.")
    # The stream that we name must outlive the export, as only the default one is sure to.
    stream = context.default_stream
    interface = _describe(view, addresses.export_address(view, stream, for_good=True))
    if not view.size:
        interface["data"] = 0, view.readonly
    return {**interface, "stream": addresses.stream_argument(stream, context)}


def import_array(producer: object, interface: Any) -> Imported:
    try:
        address, readonly = interface["data"]
        dtype, shape = np.dtype(interface["typestr"]), as_axes(interface["shape"], "shape")
        strides, stream = interface.get("strides"), interface.get("stream")
    except (KeyError, TypeError, ValueError) as error:
        raise InvalidArgumentError(f"The CUDA array interface is malformed: {error!r}.") from error
    if interface.get("mask") is not None:
        raise InvalidArgumentError("The CUDA array has a mask. Apply it or drop it first.")
    if dtype.type is np.void:
        # The interface has no code for bfloat16 and float8, but the producer's dtype has a name.
        dtype = dtypes.resolve(getattr(producer, "dtype", dtype))
    address = as_size(address or 0, "The address")
    context = addresses.any_cuda_context()
    if 0 not in shape:
        assert context.dlpack is not None
        index = context.call_with_user_input(context.dlpack.index_of, (address,))
        context = get_context(f"{context.device.kind}:{index}")
        # CuPy names a stream of the current device, whichever device the array is on.
        stream = addresses.as_current(context, lambda: _stream_of(producer))
    producer_stream = None if stream is None else addresses.named_stream(context, stream)
    strides = None if strides is None else as_axes(strides, "strides")
    source = wrap_external(
        External(context, address, dtype, shape, strides, bool(readonly), producer)
    )
    addresses.receive(source[0], producer_stream)
    return source


def _stream_of(producer: Any) -> Any:
    return producer.__cuda_array_interface__.get("stream")


def _describe(view: StridedView, address: int) -> dict[str, Any]:
    """Return the interface of a view whose allocation starts at `address`."""
    dtype = view.dtype
    strides = None if view.is_contiguous else tuple(s * dtype.itemsize for s in view.strides)
    # The interface has no code for bfloat16 and float8. CuPy takes their names, and others refuse.
    typestr = dtypes.name_of(dtype) if dtypes.is_extended(dtype) else dtype.str
    return {
        "version": 3,
        "data": (address + view.start, view.readonly),
        "typestr": typestr,
        "shape": view.shape,
        "strides": strides,
    }
