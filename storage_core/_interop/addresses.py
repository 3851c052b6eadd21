"""Device memory that crosses by address, and the streams on either side of it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

from storage_core._base.sizes import as_integer
from storage_core._device.context import DeviceContext
from storage_core._device.registry import contexts_of
from storage_core._device.streams import StreamState
from storage_core._interop import capsules, export_index
from storage_core._memory import ordering
from storage_core._memory.view import StridedView
from storage_core._placement.devices import get_context, host_context, open_contexts
from storage_core._placement.returning import use
from storage_core._placement.spilling import is_spilled, track
from storage_core.backend import CurrentDevice, HostWait, StreamObjects
from storage_core.errors import CopyRequiredError, DeviceUnavailableError

T = TypeVar("T")

CUDA, ONE_API = 2, 14

# DLPack's device types, for the kinds that it names.
_TYPES = {"cpu": 1, "cuda": CUDA, "opencl": 4, "rocm": 10, "wgpu": 15}
_OTHER_TYPE = 12
# Page-locked memory of CUDA and ROCm is host memory, and managed memory is CUDA's.
_SAME_AS = {3: 1, 11: 1, 13: CUDA}


def dl_device(context: DeviceContext) -> tuple[int, int]:
    if context.dlpack is not None and not context.is_host:
        return context.dlpack.dl_device
    return _TYPES.get(context.device.kind, _OTHER_TYPE), context.device.index


def context_of(device: tuple[int, int]) -> DeviceContext:
    """Return the context that can take memory by address from a DLPack device."""
    code, index = _SAME_AS.get(device[0], device[0]), device[1]
    if code == capsules.CPU[0]:
        return host_context()
    known = [context for context in open_contexts() if dl_device(context) == (code, index)]
    if not known and code == ONE_API:
        # Its ids also count the devices that the plugin cannot use, so ours may be lower.
        candidates = (get_context(found.device) for found in contexts_of("sycl")[: index + 1])
        known = [context for context in candidates if dl_device(context) == (code, index)]
    known = known or [get_context(f"{kind}:{index}") for kind in _TYPES if _TYPES[kind] == code]
    for context in known:
        if context.dlpack is not None and context.adoption is not None:
            return context
    raise DeviceUnavailableError(
        f"No open device takes memory of DLPack device type {code}, id {index}. "
        "Name that device with device=, or adopt the buffer with from_native()."
    )


def any_cuda_context() -> DeviceContext:
    """Return one that is open already, if possible: opening another GPU takes memory on it."""
    known = [dl_device(context) for context in open_contexts() if context.dlpack is not None]
    return context_of(next((device for device in known if device[0] == CUDA), (CUDA, 0)))


def as_current(context: DeviceContext, ask: Callable[[], T]) -> T:
    """Ask a producer with its device current, which is where torch and CuPy order an export."""
    current: CurrentDevice | None = context.capabilities[CurrentDevice]
    return ask() if current is None else cast(T, context.call_once(current.call_as_current, ask))


def checked_stream(context: DeviceContext, argument: Any) -> object:
    """Check the type of a consumer's `stream=`, unless the backend is the judge of that."""
    takes_objects = context.capabilities[StreamObjects] is not None
    is_object = takes_objects and not hasattr(argument, "__index__")
    return argument if is_object else as_integer(argument, "stream")


def waits_on_host(context: DeviceContext) -> bool:
    """Say whether a consumer that names no stream may use the memory on any stream at all."""
    policy: HostWait | None = context.capabilities[HostWait]
    return policy is not None and bool(policy.wait_on_host)


def named_stream(context: DeviceContext, argument: object) -> StreamState:
    """Return the stream that another library calls `argument`."""
    assert context.dlpack is not None
    objects: StreamObjects | None = context.capabilities[StreamObjects]
    wrap = context.dlpack.numbered_stream if objects is None else objects.named_stream
    return context.add_stream(context.call_with_user_input(wrap, (argument,)))


def stream_argument(stream: StreamState | None, context: DeviceContext) -> object:
    """Return what other libraries call one of our streams."""
    if stream is None or context.dlpack is None:
        return None
    objects: StreamObjects | None = context.capabilities[StreamObjects]
    name = context.dlpack.stream_number if objects is None else objects.stream_argument
    return context.call_once(name, stream.handle)


def export_address(
    view: StridedView, consumer: StreamState | None, *, for_good: bool = False
) -> int:
    """Order `consumer` after our work on device memory, and return the allocation's address.

    The caller holds the allocation's export token, or else passes `for_good`.
    """
    allocation, context = view.allocation, view.allocation.context
    if context.dlpack is None:
        raise CopyRequiredError(
            f"Memory on {context.device} has no address that another library could use. "
            "Copy it with cpu(), or use native()."
        )
    context.require_usable()
    if allocation.finalizer is not None:
        if for_good:
            track(allocation).is_fixed = True
        was_spilled = is_spilled(allocation)
        use(allocation, not view.readonly)
        if was_spilled and consumer is None:  # The consumer cannot know of the upload just queued.
            ordering.wait_for(None, view, write=False, replace=False)
    if not allocation.block.size:
        return 0
    address = context.call_once(context.dlpack.address, allocation.block.handle)
    if consumer is not None:
        ordering.wait_for(consumer, view, write=not view.readonly, replace=False)
    allocation.block.exported = True
    export_index.remember(view, address)
    return address


def receive(view: StridedView, producer: StreamState | None) -> None:
    """Order all later use of imported memory after the work so far on `producer`."""
    if producer is not None and view.size:
        ordering.note(producer, view, write=True, keep=False)
        if view.allocation.context.has_many_streams:
            producer.record()
