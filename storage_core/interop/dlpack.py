"""DLPack in both directions, by the rules of the Python array API."""

from __future__ import annotations

import operator
from typing import Any

from storage_core import layout, transfer
from storage_core.errors import (
    CopyRequiredError,
    DeviceUnavailableError,
    InvalidArgumentError,
    StorageError,
)
from storage_core.interop import addresses, capsules, exports, torch_tensors
from storage_core.interop.admission import Foreign, Source, admit
from storage_core.memory.engine import Queue
from storage_core.memory.place import Place, host
from storage_core.memory.region import Region
from storage_core.sizes import as_integer

_NO_ORDERING = -1
# torch can hold a change of sign as a flag, which DLPack lacks. It exports a negated view as if
# the flag were not set.
_LAZY_SIGNS = (("is_neg", "resolve_neg"), ("is_conj", "resolve_conj"))


def export(
    region: Region,
    stream: int | None,
    max_version: tuple[int, int] | None,
    dl_device: tuple[int, int] | None,
    copy: bool | None,
) -> object:
    region.require_values()
    origin = region.allocation.place
    place = _destination(origin, dl_device)
    versioned = max_version is not None and _pair(max_version, "max_version")[0] >= 1
    stream = None if stream is None else as_integer(stream, "stream")
    consumer = None
    if place.is_host and stream not in (None, _NO_ORDERING):
        raise InvalidArgumentError(f"Host memory has no streams: pass None, not {stream!r}.")
    if not place.is_host and place.dlpack is None:
        addresses.lend(region, None)  # Refuses, before anything is copied.
    if not place.is_host and stream != _NO_ORDERING:
        consumer = addresses.numbered_queue(place, stream)

    obstacle = _obstacle(region, place, versioned)
    if obstacle and copy is not None and not copy:
        raise CopyRequiredError(
            f"The memory cannot be exported as it is: {obstacle}. Allow a copy."
        )
    copied = bool(obstacle or copy)
    if copied:
        allocation = transfer.duplicate(region, place, region.dtype)
        region = Region(allocation, 0, region.dtype, region.shape, layout.c_strides(region.shape))
    try:
        return _capsule(region, consumer, versioned=versioned, copied=copied)
    except BaseException:
        if copied:
            region.allocation.release()
        raise


def _pair(value: Any, what: str) -> tuple[int, int]:
    try:
        first, second = map(operator.index, value)
    except (TypeError, ValueError):
        raise InvalidArgumentError(f"{what} must be two integers, not {value!r}.") from None
    return first, second


def _destination(origin: Place, dl_device: tuple[int, int] | None) -> Place:
    if dl_device is None:
        return origin
    wanted = _pair(dl_device, "dl_device")
    if wanted == addresses.dl_device(origin):
        return origin
    if wanted == capsules.CPU:
        return host()
    raise CopyRequiredError(
        f"Memory on {origin.device} is exported there or to the host, not to DLPack device "
        f"{wanted}. Move it with to() first."
    )


def _obstacle(region: Region, place: Place, versioned: bool) -> str | None:
    if place is not region.allocation.place:
        return f"it is on {region.allocation.place.device}"
    if region.runs_backwards:
        return "it has a negative stride, on which consumers crash"
    if region.readonly and not versioned:
        return "it is read-only, which the consumer's version of DLPack cannot express"
    return None


def _capsule(region: Region, consumer: Queue | None, *, versioned: bool, copied: bool) -> object:
    allocation = region.allocation
    lender: object
    if allocation.place.is_host:
        lender, address = exports.to_array(region), allocation.address()
        exports.remember(region, address)
    else:
        lender, address = (allocation, allocation.tally), addresses.lend(region, consumer)
    contents = capsules.Contents(
        address + region.start if region.size else 0,
        addresses.dl_device(allocation.place),
        region.dtype,
        region.shape,
        layout.c_strides(region.shape) if region.is_contiguous else tuple(map(abs, region.strides)),
        region.readonly,
    )
    return capsules.wrap(contents, lender, versioned=versioned, copied=copied)


def borrow(producer: Any, *, share: bool, to_host: bool) -> Source:
    """Import another library's array. With `share`, the producer may not copy either."""
    if torch_tensors.is_tensor(producer):
        producer = torch_tensors.detached(producer)
        torch_tensors.require_memory(producer)
    for pending, resolve in _LAZY_SIGNS:
        if hasattr(producer, resolve) and _ask(producer, pending):
            resolved = borrow(_ask(producer, resolve), share=False, to_host=to_host)
            return Source(resolved.region, f"its signs are not in memory until {resolve}()")
    options: dict[str, object] = {"copy": False} if share else {}
    try:
        place = addresses.place_of(_pair(_ask(producer, "__dlpack_device__"), "A DLPack device"))
    except DeviceUnavailableError:
        if not to_host:
            raise
        place, options["dl_device"] = host(), capsules.CPU
    queue = None if place.is_host else place.engine.queue()
    stream = {} if queue is None else {"stream": addresses.stream_number(queue, place)}
    try:
        capsule = _ask(producer, "__dlpack__", max_version=capsules.VERSION, **options, **stream)
    except StorageError as error:
        # A subclass, such as Arrow's, is about the data and not about the keywords.
        if type(error.__cause__) is not TypeError:
            raise
        capsule = _ask(producer, "__dlpack__", **stream)  # It predates the newer keywords.

    contents, owner = capsules.consume(capsule)
    address, device, dtype, shape, strides, readonly = contents
    if addresses.place_of(device) is not place:
        raise InvalidArgumentError(f"The capsule is on DLPack device {device}, not {place.device}.")
    byte_strides = strides and tuple(stride * dtype.itemsize for stride in strides)
    source = admit(Foreign(place, address, dtype, shape, byte_strides, readonly, owner))
    addresses.receive(source.region, queue)
    return source


def _ask(producer: object, method: str, **options: object) -> Any:
    try:
        return getattr(producer, method)(**options)
    except StorageError:
        raise
    except Exception as error:
        kind = CopyRequiredError if isinstance(error, BufferError) else InvalidArgumentError
        raise kind(f"The {type(producer).__name__} refused DLPack export: {error}") from error
