"""Device memory that crosses by address, and the streams on either side of it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar, cast

from storage_core._interop import capsules, export_index
from storage_core._memory import ordering
from storage_core._memory.devices import get_context, host_context, open_contexts
from storage_core._memory.view import StridedView
from storage_core._runtime.context import DeviceContext
from storage_core._runtime.streams import StreamState
from storage_core.backend import CurrentDevice
from storage_core.errors import CopyRequiredError, DeviceUnavailableError

T = TypeVar("T")

CUDA = 2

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


def numbered_stream(context: DeviceContext, number: int | None) -> StreamState:
    assert context.dlpack is not None
    return context.add_stream(context.call_with_user_input(context.dlpack.numbered_stream, number))


def stream_number(stream: StreamState | None, context: DeviceContext) -> int | None:
    if stream is None or context.dlpack is None:
        return None
    return context.call_once(context.dlpack.stream_number, stream.handle)


def export_address(view: StridedView, consumer: StreamState | None) -> int:
    """Order `consumer` after our work on device memory, and return the allocation's address."""
    allocation, context = view.allocation, view.allocation.context
    if context.dlpack is None:
        raise CopyRequiredError(
            f"Memory on {context.device} has no address that another library could use. "
            "Copy it with cpu(), or use native()."
        )
    context.require_usable()
    if not allocation.block.size:
        return 0
    address = context.call_once(context.dlpack.address, allocation.block.handle)
    if consumer is not None:
        ordering.wait_for(consumer, view, not view.readonly, False)
    allocation.block.exported = True
    export_index.remember(view, address)
    return address


def receive(view: StridedView, producer: StreamState | None) -> None:
    """Order all later use of imported memory after the work so far on `producer`."""
    if producer is not None and view.size:
        ordering.note(producer, view, True, False)
        if view.allocation.context.has_many_streams:
            producer.record()
