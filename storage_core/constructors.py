"""The functions that make a Storage or a Tensor."""

from __future__ import annotations

from storage_core import dtypes, layout, transfer
from storage_core.device import DeviceLike
from storage_core.dtypes import DTypeLike, resolve
from storage_core.errors import CopyRequiredError, InvalidArgumentError
from storage_core.interop import addresses, torch_tensors
from storage_core.interop.admission import Foreign, admit
from storage_core.interop.sources import borrow, lets_go
from storage_core.memory.allocation import allocate, allocate_pinned
from storage_core.memory.place import find
from storage_core.memory.region import Region
from storage_core.movable import check_copy
from storage_core.sizes import as_size
from storage_core.storage import Storage, window
from storage_core.streams import queue_for
from storage_core.tensor import Tensor, check_gradient, tensor_of
from storage_core.transfer.routes import Mode


def empty(
    n: int,
    dtype: DTypeLike = "float32",
    device: DeviceLike = "cpu",
    *,
    pinned_for: DeviceLike | None = None,
) -> Storage:
    """Allocate `n` elements, whose values are whatever the memory last held.

    Args:
        n: The number of elements.
        dtype: Their type.
        device: Where they live.
        pinned_for: Page-lock host memory for this device's backend, if it can do that.
    """
    if type(n) is not int or n < 0:
        n = as_size(n, "The number of elements")
    element, place = resolve(dtype), find(device)
    if pinned_for is None:
        return window(allocate(place, n * element.itemsize), 0, n, element, False)
    if not place.is_host:
        raise InvalidArgumentError(
            f"Pinned memory is host memory, so pinned_for needs the device cpu, not {place.device}."
        )
    return window(allocate_pinned(find(pinned_for), n * element.itemsize), 0, n, element, False)


def zeros(
    n: int,
    dtype: DTypeLike = "float32",
    device: DeviceLike = "cpu",
    *,
    pinned_for: DeviceLike | None = None,
) -> Storage:
    """Like `empty`, with every element zero."""
    return _filled(empty(n, dtype, device, pinned_for=pinned_for), b"\0")


def full(
    n: int,
    value: complex,
    dtype: DTypeLike = "float32",
    device: DeviceLike = "cpu",
    *,
    pinned_for: DeviceLike | None = None,
) -> Storage:
    """Like `empty`, with every element `value`."""
    pattern = dtypes.pattern_of(value, resolve(dtype))
    return _filled(empty(n, dtype, device, pinned_for=pinned_for), pattern)


@lets_go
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
    mode = Mode.STAGED if pinned else Mode.BLOCKING
    region = _obtain(data, dtype, device, copy, flat=True, mode=mode)
    if isinstance(data, Storage) and region.allocation is data._allocation:
        return data
    return window(region.allocation, region.start, region.size, region.dtype, region.readonly)


@lets_go
def astensor(
    data: object,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    *,
    copy: bool | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Like `asstorage`, but keep the shape and, if the memory is shared, the strides."""
    region = _obtain(data, dtype, device, copy, requires_grad=requires_grad)
    return tensor_of(region, bool(requires_grad))


@lets_go
def from_dlpack(x: object, *, device: DeviceLike | None = None, copy: bool | None = None) -> Tensor:
    """Import another library's array, ordered after the work that it has queued."""
    if not hasattr(x, "__dlpack__"):
        raise InvalidArgumentError(
            f"A {type(x).__name__} has no __dlpack__ method. Pass the array itself, "
            "or use astensor() for other data."
        )
    return tensor_of(_obtain(x, None, device, copy, array_method=False))


@lets_go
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
        owner: What to keep alive for as long as the memory is in use. It must not refer to the
            result, or neither is ever freed.
        readonly: Refuse writes.
        stream: The stream that is writing the buffer. With None, that work must be finished or
            on this thread's current stream.
    """
    n, byte_offset = as_size(n, "The number of elements"), as_size(byte_offset, "byte_offset")
    element, place = resolve(dtype), find(device)
    if place.adoption is None:
        raise InvalidArgumentError(f"{place.device} cannot adopt buffers. Copy with asstorage().")
    queue = queue_for(place, stream)
    if torch_tensors.is_tensor(owner):
        owner = owner, torch_tensors.detached(owner)
    foreign = Foreign(place, buffer, element, (n,), None, bool(readonly), owner, byte_offset)
    region, obstacle = admit(foreign)
    if obstacle is not None:
        raise InvalidArgumentError(f"The buffer cannot be adopted: {obstacle}.")
    addresses.receive(region, queue)
    return window(region.allocation, region.start, n, element, region.readonly)


def _filled(storage: Storage, pattern: bytes) -> Storage:
    try:
        transfer.fill(storage._span(), pattern)
    except BaseException:
        storage._allocation.release()
        raise
    return storage


def _obtain(
    data: object,
    dtype: DTypeLike | None,
    device: DeviceLike | None,
    copy: bool | None,
    *,
    flat: bool = False,
    mode: Mode = Mode.BLOCKING,
    requires_grad: bool = False,
    array_method: bool = True,
) -> Region:
    """Return `data` itself where the caller allows that and it fits, or else a packed copy."""
    check_copy(copy)
    must_share = copy is not None and not copy
    wanted = None if dtype is None else resolve(dtype)
    place = None if device is None else find(device)
    to_host = bool(place and place.is_host)
    region, obstacle = borrow(
        data, wanted, share=must_share, to_host=to_host, array_method=array_method
    )
    origin = region.allocation.place
    wanted, place = region.dtype if wanted is None else wanted, place or origin
    check_gradient(wanted, requires_grad)
    if place is not origin:
        obstacle = obstacle or f"it is on {origin.device}, not {place.device}"
    elif wanted is not region.dtype:
        obstacle = obstacle or f"it holds {region.dtype}, not {wanted}"
    elif flat and not region.is_contiguous:
        obstacle = obstacle or "its elements are not packed in C order"
    if obstacle is None and not copy:
        return region
    if must_share:
        raise CopyRequiredError(f"The data cannot be shared: {obstacle}. Allow a copy.")
    allocation = transfer.duplicate(region, place, wanted, mode)
    return Region(allocation, 0, wanted, region.shape, layout.c_strides(region.shape))
