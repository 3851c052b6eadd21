"""Reads objects that only NumPy's own protocols describe: `__array_interface__` and `__array__`."""

from __future__ import annotations

from typing import Any

import numpy as np

from storage_core._base import dtypes
from storage_core._base.dtypes import NDArray
from storage_core._base.masks import refuse_masked
from storage_core._interop import torch_tensors
from storage_core._interop.arrays import ArrayInterface
from storage_core._interop.external import Imported, wrap_array
from storage_core.errors import (
    CopyRequiredError,
    InvalidArgumentError,
    OutOfMemoryError,
    StorageError,
)


def from_interface(producer: object, interface: Any) -> Imported:
    try:
        if interface.get("mask") is not None:
            raise ValueError("it has a mask. Apply it or drop it first")
        array = _described(producer, interface)
    except (AttributeError, BufferError, KeyError, OverflowError, TypeError, ValueError) as error:
        raise InvalidArgumentError(
            f"The array interface of the {type(producer).__name__} cannot be used: {error!r}."
        ) from error
    if array.dtype.kind == "V":
        # The interface has no name for bfloat16 and float8, but the producer's dtype has.
        named = dtypes.resolve(getattr(producer, "dtype", array.dtype))
        array = array.view(named) if named.itemsize == array.itemsize else array
    return wrap_array(array)


def _described(producer: object, interface: dict[str, Any]) -> NDArray:
    data = interface["data"]
    if np.dtype(interface["typestr"]).hasobject:
        raise TypeError("it holds Python objects, not numbers")
    if isinstance(data, tuple):
        if not data[0] and 0 not in interface["shape"]:
            raise ValueError("its address is null")
        # Either may own the memory: a NumPy scalar, for one, leaves its copy in the dict.
        return np.asarray(ArrayInterface(interface, producer))
    # Given the interface, NumPy would neither check the buffer's size nor keep it from resizing.
    return np.ndarray(
        interface["shape"],
        np.dtype(interface["typestr"]),
        np.frombuffer(data, np.uint8),
        interface.get("offset", 0),
        interface.get("strides"),
    )


def from_method(producer: Any, *, share: bool) -> Imported:
    """Import what `__array__` returns. With `share`, the producer may not copy."""
    name = type(producer).__name__
    if _has_arrow_nulls(producer):
        raise InvalidArgumentError(f"The {name} has nulls. Fill them or drop them first.")
    try:
        array = producer.__array__(copy=False) if share else producer.__array__()
    except StorageError:
        raise
    except MemoryError as error:
        raise OutOfMemoryError(f"The host has no room for the values of the {name}.") from error
    except Exception as error:
        if share:
            raise CopyRequiredError(
                f"The {name} cannot be shared: {error}. Allow a copy."
            ) from error
        raise InvalidArgumentError(f"The {name} refused to become an array: {error}") from error
    if not isinstance(array, np.ndarray):
        raise InvalidArgumentError(
            f"__array__ of the {name} returned a {type(array).__name__}, not a NumPy array."
        )
    refuse_masked(array)
    return wrap_array(array)


def after_refusal(producer: Any) -> Imported | None:
    """Return the values of an array that refused DLPack export, if they come unchanged."""
    if torch_tensors.is_tensor(producer) or not hasattr(producer, "__array__"):
        return None
    try:
        dtype = dtypes.resolve(getattr(producer, "dtype", None))
        view = from_method(producer, share=False)[0]
    except OutOfMemoryError:
        raise
    except StorageError:
        return None
    return (view, "it refused DLPack export") if view.dtype == dtype else None


def _has_arrow_nulls(producer: Any) -> bool:
    """Arrow's `__array__` turns each null into a NaN, in a chunked array and in a table."""
    columns = producer.columns if hasattr(producer, "num_columns") else [producer]
    counts = (getattr(column, "null_count", 0) for column in columns)
    return any(isinstance(count, int) and count > 0 for count in counts)
