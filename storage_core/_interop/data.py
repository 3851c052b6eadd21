# cython: binding=True
"""Reads whatever a user passes as `data`, in place wherever that is possible."""

from __future__ import annotations

import functools
import numbers
import traceback
from collections.abc import Callable
from sys import exception
from typing import Any, ParamSpec, TypeVar

import numpy as np
from numpy import ndarray

from storage_core._base import dtypes
from storage_core._base.dtypes import DType, NDArray
from storage_core._base.masks import refuse_masked
from storage_core._interop import array_likes, cuda_array, dlpack
from storage_core._interop.exportable import Exportable
from storage_core._interop.external import Imported, wrap_array
from storage_core.errors import (
    CopyRequiredError,
    InvalidArgumentError,
    OutOfMemoryError,
    StorageError,
    UnsupportedDTypeError,
)

P = ParamSpec("P")
T = TypeVar("T")


def import_data(
    data: Any,
    list_dtype: DType | None = None,
    share: bool = False,
    to_host: bool = False,
    array_method: bool = True,
) -> Imported:
    """Return a view of `data`, and why it had to be copied, if it had.

    Args:
        list_dtype: The dtype of Python numbers, which have none of their own.
        share: Whether the caller forbids copies.
        to_host: Whether the caller wants host memory, so that a producer may download for us.
        array_method: Whether `__array__` may serve, which can return a copy without saying so.
    """
    if isinstance(data, Exportable):
        return data._view, None
    if type(data) is ndarray:
        return wrap_array(data)
    if isinstance(data, ndarray):
        refuse_masked(data)
        return wrap_array(data)
    if isinstance(data, np.generic):
        return wrap_array(np.array(data))[0], "it is a scalar"
    if isinstance(data, list | tuple | range | numbers.Number):
        refuse_masked(data)
        view = wrap_array(_from_numbers(data, list_dtype))[0]
        return view, f"it is a Python {type(data).__name__}"
    if hasattr(data, "__dlpack__"):
        try:
            return dlpack.import_array(data, share=share, to_host=to_host)
        except (CopyRequiredError, InvalidArgumentError):
            if share or not array_method or (source := array_likes.after_refusal(data)) is None:
                raise
            return source
    if (interface := getattr(data, "__cuda_array_interface__", None)) is not None:
        return cuda_array.import_array(data, interface)
    try:
        array = np.asarray(memoryview(data))
    except TypeError:
        pass
    except (ValueError, BufferError) as error:
        raise InvalidArgumentError(f"The {type(data).__name__} has no buffer: {error}") from error
    else:
        return wrap_array(array.view(np.uint8) if array.dtype == "S1" else array)
    if (interface := getattr(data, "__array_interface__", None)) is not None:
        return array_likes.from_interface(data, interface)
    if array_method and hasattr(data, "__array__"):
        return array_likes.from_method(data, share=share)
    raise UnsupportedDTypeError(
        f"The type {type(data).__name__} is not data. Pass a list, a NumPy array, or an object "
        "with DLPack, an array interface, the buffer protocol or __array__. "
        "A device's own buffer needs from_native()."
    )


def release_on_error(function: Callable[P, T]) -> Callable[P, T]:
    """Make a function that imports the user's data release it when it fails.

    The frames of a held exception would keep the buffer, and an `mmap` could then not be closed.
    """

    @functools.wraps(function)
    def wrapper(*arguments: P.args, **keywords: P.kwargs) -> T:
        handled = exception()
        try:
            return function(*arguments, **keywords)
        except BaseException as error:
            _clear_frames(error, handled)
            del arguments, keywords
            raise

    return wrapper


def _clear_frames(error: BaseException, handled: BaseException | None) -> None:
    """Clear the chain of `error`, as far as the one that the caller was already handling."""
    chain = [error]
    for failure in chain:
        for link in (failure.__cause__, failure.__context__):
            if link is not None and link is not handled and link not in chain:
                chain.append(link)
        traceback.clear_frames(failure.__traceback__)


def _from_numbers(data: Any, dtype: DType | None) -> NDArray:
    try:
        array = np.array(data)
        # Integers beyond 64 bits make an array of objects.
        huge = array.dtype.hasobject and all(isinstance(x, numbers.Real) for x in array.flat)
        if dtype is None or not huge:
            dtypes.resolve(array.dtype)
        if dtype is None or array.dtype == dtype:
            return array
        dtypes.check_conversion(array.dtype, dtype)
        with np.errstate(all="ignore"):
            if dtype.kind in "iu":
                # From Python numbers NumPy checks the range, where `astype` would wrap around.
                return np.array(array.tolist() if array.dtype.kind in "iu" else data, dtype)
            return (array.astype(float) if huge else array).astype(dtype)
    except StorageError:
        raise
    except MemoryError as error:
        raise OutOfMemoryError(f"The host has no room for these values: {error!r}.") from error
    except (ValueError, OverflowError, TypeError, RuntimeError) as error:
        # The last two come from other libraries' arrays inside the list.
        what = "an array" if dtype is None else dtype
        raise InvalidArgumentError(f"The values cannot become {what}: {error}") from error
