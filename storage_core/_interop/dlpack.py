"""DLPack in both directions, by the rules of the Python array API."""

from __future__ import annotations

import operator
from typing import Any

from storage_core._base import dtypes, layout
from storage_core._copy.operations import duplicate
from storage_core._device.context import DeviceContext
from storage_core._device.streams import StreamState
from storage_core._interop import addresses, arrays, capsules, export_index, torch_tensors
from storage_core._interop.external import External, Imported, wrap_external
from storage_core._memory import ordering
from storage_core._memory.view import StridedView
from storage_core._placement.devices import host_context
from storage_core.errors import (
    CopyRequiredError,
    DeviceUnavailableError,
    InvalidArgumentError,
    StorageError,
)

_NO_ORDERING = -1
# torch can hold a change of sign as a flag, which DLPack lacks. It exports a negated view as if
# the flag were not set.
_LAZY_SIGNS = (("is_neg", "resolve_neg"), ("is_conj", "resolve_conj"))


def export(
    view: StridedView,
    stream: object,
    max_version: tuple[int, int] | None,
    dl_device: tuple[int, int] | None,
    copy: bool | None,
) -> object:
    view.require_values()
    origin = view.allocation.context
    context = _destination(origin, dl_device)
    versioned = max_version is not None and _pair(max_version, "max_version")[0] >= 1
    if stream is not None:
        stream = addresses.checked_stream(context, stream)
    on_host = stream is None and not context.is_host and addresses.waits_on_host(context)
    consumer = None
    if context.is_host and stream not in (None, _NO_ORDERING):
        raise InvalidArgumentError(f"Host memory has no streams: pass None, not {stream!r}.")
    if not context.is_host and context.dlpack is None:
        addresses.export_address(view, None)  # Refuses, before anything is copied.
    if not (context.is_host or on_host) and stream != _NO_ORDERING:
        consumer = addresses.named_stream(context, stream)

    obstacle = _obstacle(view, context, versioned)
    if obstacle and copy is not None and not copy:
        raise CopyRequiredError(
            f"The memory cannot be exported as it is: {obstacle}. Allow a copy."
        )
    copied = bool(obstacle or copy)
    if copied:
        view = duplicate(view, context, view.dtype)
    try:
        if on_host:
            ordering.wait_for(None, view, write=not view.readonly, replace=False)
        return _capsule(view, consumer, versioned=versioned, copied=copied)
    except BaseException:
        if copied:
            view.allocation.release()
        raise


def _pair(value: Any, what: str) -> tuple[int, int]:
    try:
        first, second = value
        return operator.index(first), operator.index(second)
    except (TypeError, ValueError):
        raise InvalidArgumentError(f"{what} must be two integers, not {value!r}.") from None


def _destination(origin: DeviceContext, dl_device: tuple[int, int] | None) -> DeviceContext:
    if dl_device is None:
        return origin
    wanted = _pair(dl_device, "dl_device")
    if wanted == addresses.dl_device(origin):
        return origin
    if wanted == capsules.CPU:
        return host_context()
    raise CopyRequiredError(
        f"Memory on {origin.device} is exported there or to the host, not to DLPack device "
        f"{wanted}. Move it with to() first."
    )


def _obstacle(view: StridedView, context: DeviceContext, versioned: bool) -> str | None:
    if context is not view.allocation.context:
        return f"it is on {view.allocation.context.device}"
    if view.runs_backwards:
        return "it has a negative stride, on which consumers crash"
    if view.readonly and not versioned:
        return "it is read-only, which the consumer's version of DLPack cannot express"
    return None


def _capsule(
    view: StridedView, consumer: StreamState | None, versioned: bool, copied: bool
) -> object:
    allocation = view.allocation
    owner: object
    if allocation.context.is_host:
        owner = array = arrays.to_array(view)
        address = allocation.address()
        if allocation.block.needs_index:
            export_index.remember(view, address)
        if view.is_contiguous and view.nbytes and not (copied or dtypes.is_extended(view.dtype)):
            # NumPy's own capsule says all that ours would.
            return array.__dlpack__(max_version=capsules.VERSION if versioned else None)
    else:
        owner = allocation, allocation.token(), allocation.export_token()
        address = addresses.export_address(view, consumer)
    contents = capsules.Contents(
        address + view.start if view.size else 0,
        addresses.dl_device(allocation.context),
        view.dtype,
        view.shape,
        layout.c_strides(view.shape) if view.is_contiguous else tuple(map(abs, view.strides)),
        view.readonly,
    )
    return capsules.wrap(contents, owner, versioned=versioned, copied=copied)


def import_array(producer: Any, *, share: bool, to_host: bool) -> Imported:
    """Import another library's array. With `share`, the producer may not copy either."""
    hold = None
    if torch_tensors.is_tensor(producer):
        if hasattr(producer, "_as_storage_core"):  # It is lazy, and its export would read it.
            return producer._as_storage_core()._view, None
        hold = torch_tensors.Hold(producer)
        producer = hold.tensor
        torch_tensors.require_memory(producer)
    for pending, resolve in _LAZY_SIGNS:
        if hasattr(producer, resolve) and _ask(producer, pending):
            resolved, _ = import_array(_ask(producer, resolve), share=False, to_host=to_host)
            return resolved, f"its signs are not in memory until {resolve}()"
    options: dict[str, object] = {"copy": False} if share else {}
    try:
        context = addresses.context_of(
            _pair(_ask(producer, "__dlpack_device__"), "A DLPack device")
        )
    except DeviceUnavailableError:
        if not to_host:
            raise
        context, options["dl_device"] = host_context(), capsules.CPU
    ours = None if context.is_host else context.current_stream()
    stream = {} if ours is None else {"stream": addresses.stream_argument(ours, context)}

    def ask(**keywords: object) -> Any:
        return addresses.as_current(context, lambda: _ask(producer, "__dlpack__", **keywords))

    try:
        capsule = ask(max_version=capsules.VERSION, **options, **stream)
    except StorageError as error:
        # A subclass, such as Arrow's, is about the data and not about the keywords.
        if type(error.__cause__) is not TypeError:
            raise
        capsule = ask(**stream)  # It predates the newer keywords.

    contents, owner = capsules.consume(capsule)
    if hold is not None:
        owner = owner, hold
    address, device, dtype, shape, strides, readonly = contents
    if addresses.context_of(device) is not context:
        raise InvalidArgumentError(
            f"The capsule is on DLPack device {device}, not {context.device}."
        )
    byte_strides = strides and tuple(stride * dtype.itemsize for stride in strides)
    source = wrap_external(External(context, address, dtype, shape, byte_strides, readonly, owner))
    addresses.receive(source[0], ours)
    return source


def _ask(producer: object, method: str, **options: object) -> Any:
    try:
        return getattr(producer, method)(**options)
    except StorageError:
        raise
    except Exception as error:
        kind = CopyRequiredError if isinstance(error, BufferError) else InvalidArgumentError
        raise kind(f"The {type(producer).__name__} refused DLPack export: {error}") from error
