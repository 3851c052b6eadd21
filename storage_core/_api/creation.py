# cython: binding=True
"""The functions that make a Storage or a Tensor."""

from __future__ import annotations

import math
import weakref
from typing import Any, TypeAlias, overload

from storage_core._api.array import check_copy
from storage_core._api.storage import Storage, storage_of
from storage_core._api.streams import state_of
from storage_core._api.tensor import Tensor, as_shape, check_gradient, tensor_of
from storage_core._base.device import DeviceLike
from storage_core._base.dtypes import DTypeLike, pattern_of, resolve, size_of
from storage_core._base.sizes import as_size
from storage_core._copy.operations import duplicate, fill
from storage_core._copy.routes import STAGED
from storage_core._interop import addresses, owners, torch_tensors
from storage_core._interop.data import import_data, release_on_error
from storage_core._interop.external import External, wrap_external
from storage_core._memory.view import StridedView, packed_view
from storage_core._placement.allocating import allocate
from storage_core._placement.devices import get_context
from storage_core.errors import CopyRequiredError, InvalidArgumentError

Shape: TypeAlias = tuple[int, ...] | list[int]


@overload
def empty(
    n: int,
    dtype: DTypeLike = ...,
    device: DeviceLike = ...,
    *,
    pinned_for: DeviceLike | None = ...,
) -> Storage: ...
@overload
def empty(
    n: Shape,
    dtype: DTypeLike = ...,
    device: DeviceLike = ...,
    *,
    pinned_for: DeviceLike | None = ...,
) -> Tensor: ...
def empty(
    n: int | Shape,
    dtype: DTypeLike = "float32",
    device: DeviceLike = "cpu",
    *,
    pinned_for: DeviceLike | None = None,
) -> Storage | Tensor:
    """Allocate elements, whose values are whatever the memory last held.

    Args:
        n: Their number, for a Storage, or a tuple or list of lengths, for a contiguous Tensor.
        dtype: Their type.
        device: Where they live.
        pinned_for: Page-lock host memory for this device's backend, if it can do that.
    """
    return _wrap(n, _allocate(n, dtype, device, pinned_for))


@overload
def zeros(
    n: int,
    dtype: DTypeLike = ...,
    device: DeviceLike = ...,
    *,
    pinned_for: DeviceLike | None = ...,
) -> Storage: ...
@overload
def zeros(
    n: Shape,
    dtype: DTypeLike = ...,
    device: DeviceLike = ...,
    *,
    pinned_for: DeviceLike | None = ...,
) -> Tensor: ...
def zeros(
    n: int | Shape,
    dtype: DTypeLike = "float32",
    device: DeviceLike = "cpu",
    *,
    pinned_for: DeviceLike | None = None,
) -> Storage | Tensor:
    """Like `empty`, with every byte zero."""
    return _wrap(n, _filled(_allocate(n, dtype, device, pinned_for), b"\0"))


@overload
def full(
    n: int,
    value: complex,
    dtype: DTypeLike = ...,
    device: DeviceLike = ...,
    *,
    pinned_for: DeviceLike | None = ...,
) -> Storage: ...
@overload
def full(
    n: Shape,
    value: complex,
    dtype: DTypeLike = ...,
    device: DeviceLike = ...,
    *,
    pinned_for: DeviceLike | None = ...,
) -> Tensor: ...
def full(
    n: int | Shape,
    value: complex,
    dtype: DTypeLike = "float32",
    device: DeviceLike = "cpu",
    *,
    pinned_for: DeviceLike | None = None,
) -> Storage | Tensor:
    """Like `empty`, with every element `value`."""
    pattern = pattern_of(value, resolve(dtype))
    return _wrap(n, _filled(_allocate(n, dtype, device, pinned_for), pattern))


@release_on_error
def asstorage(
    data: object,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    *,
    copy: bool | None = None,
    pinned: bool = False,
) -> Storage:
    """Return the elements of `data`, flattened in logical C order.

    Args:
        data: A list, an array, a Storage or Tensor, or anything with DLPack, the CUDA array
            interface, the buffer protocol, `__array_interface__` or `__array__`.
        dtype: What to convert to. None keeps the dtype, or infers it as NumPy does.
        device: Where to. None stays where the data is.
        copy: None shares the memory where it can, True always copies, and False shares it or
            raises `CopyRequiredError`.
        pinned: Upload through pinned staging.
    """
    view = _obtain(
        data,
        dtype,
        device,
        copy,
        flat=True,
        flags=STAGED if pinned else 0,
        gradient=False,
        array_method=True,
    )
    if isinstance(data, Storage) and view.allocation is data._view.allocation:
        return data
    return storage_of(view.extent())


@release_on_error
def astensor(
    data: object,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    *,
    copy: bool | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Like `asstorage`, but keep the shape and, if the memory is shared, the strides."""
    view = _obtain(
        data,
        dtype,
        device,
        copy,
        flat=False,
        flags=0,
        gradient=bool(requires_grad),
        array_method=True,
    )
    return tensor_of(view, view, bool(requires_grad))


@release_on_error
def from_dlpack(x: object, *, device: DeviceLike | None = None, copy: bool | None = None) -> Tensor:
    """Import another library's array, ordered after the work that it has queued."""
    if not hasattr(x, "__dlpack__"):
        raise InvalidArgumentError(
            f"A {type(x).__name__} has no __dlpack__ method. Pass the array itself, "
            "or use astensor() for other data."
        )
    view = _obtain(x, None, device, copy, flat=False, flags=0, gradient=False, array_method=False)
    return tensor_of(view, view, False)


@release_on_error
def from_native(
    buffer: object,
    n: int,
    dtype: DTypeLike,
    device: DeviceLike,
    *,
    byte_offset: int = 0,
    owner: object = None,
    readonly: bool = False,
    stream: object = None,
) -> Storage:
    """Adopt a buffer that is already on the device. It is never pooled or freed.

    Args:
        buffer: A `cl.Buffer`, a CUDA address, or on cpu a bytes-like object.
        n: The number of elements.
        dtype: Their type.
        device: Where the buffer is.
        byte_offset: Where the elements start.
        owner: What to keep alive for as long as the memory is in use.
        readonly: Refuse writes.
        stream: The stream that is writing the buffer. With None, that work must be finished or
            on this thread's current stream.
    """
    n, byte_offset = as_size(n, "The number of elements"), as_size(byte_offset, "byte_offset")
    element, context = resolve(dtype), get_context(device)
    if context.adoption is None:
        raise InvalidArgumentError(f"{context.device} cannot adopt buffers. Copy with asstorage().")
    producer = state_of(context, stream)
    if torch_tensors.is_tensor(owner):
        owner = owner, torch_tensors.Hold(owner)
    lease = owners.Lease(owner) if owner is not None else None
    kept = lease and weakref.ref(lease)
    external = External(context, buffer, element, (n,), None, bool(readonly), kept, byte_offset)
    view, obstacle = wrap_external(external)
    if obstacle is not None:
        raise InvalidArgumentError(f"The buffer cannot be adopted: {obstacle}.")
    if lease is not None:
        owners.grant(view.allocation, lease)
    addresses.receive(view, producer)
    return storage_of(view)


def _allocate(
    n: Any, dtype: DTypeLike, device: DeviceLike, pinned_for: DeviceLike | None
) -> StridedView:
    shape = None
    if isinstance(n, (tuple, list)):
        shape = as_shape(n, resolve(dtype))
        n = math.prod(shape)
    elif type(n) is not int or n < 0:
        n = as_size(n, "The number of elements")
    element, context = resolve(dtype), get_context(device)
    pinner = None if pinned_for is None or not context.is_host else get_context(pinned_for)
    if pinned_for is not None and pinner is None:
        raise InvalidArgumentError(
            "Pinned memory is host memory, so pinned_for needs the device cpu, "
            f"not {context.device}."
        )
    allocation = allocate(context, n * size_of(element), pinner)
    return packed_view(allocation, 0, n, element, shape, False)


def _wrap(n: object, view: StridedView) -> Storage | Tensor:
    return tensor_of(view, view, False) if isinstance(n, (tuple, list)) else storage_of(view)


def _filled(view: StridedView, pattern: bytes) -> StridedView:
    try:
        fill(view, pattern)
    except BaseException:
        view.allocation.release()
        raise
    return view


def _obtain(
    data: object,
    dtype: DTypeLike | None,
    device: DeviceLike | None,
    copy: bool | None,
    flat: bool,
    flags: int,
    gradient: bool,
    array_method: bool,
) -> StridedView:
    """Return `data` itself where the caller allows that and it fits, or else a packed copy."""
    if copy is not None:
        check_copy(copy)
    must_share = copy is not None and not copy
    wanted = None if dtype is None else resolve(dtype)
    context = None if device is None else get_context(device)
    to_host = context is not None and context.is_host
    view, obstacle = import_data(data, wanted, must_share, to_host, array_method)
    origin = view.allocation.context
    if wanted is None:
        wanted = view.dtype
    if context is None:
        context = origin
    if gradient:
        check_gradient(wanted, gradient)
    if context is not origin:
        obstacle = obstacle or f"it is on {origin.device}, not {context.device}"
    elif wanted is not view.dtype:
        obstacle = obstacle or f"it holds {view.dtype}, not {wanted}"
    elif flat and not view.is_contiguous:
        obstacle = obstacle or "its elements are not packed in C order"
    if obstacle is None and not copy:
        return view
    if must_share:
        raise CopyRequiredError(f"The data cannot be shared: {obstacle}. Allow a copy.")
    return duplicate(view, context, wanted, flags)
