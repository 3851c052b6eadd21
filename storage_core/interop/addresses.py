"""Device memory that crosses by address, and the streams on either side of it."""

from __future__ import annotations

from storage_core.errors import CopyRequiredError, DeviceUnavailableError
from storage_core.interop import capsules, exports
from storage_core.memory import ordering
from storage_core.memory.engine import Queue
from storage_core.memory.place import Place, find, host, opened
from storage_core.memory.region import Region

CUDA = 2

# DLPack's device types, for the kinds that it names.
_TYPES = {"cpu": 1, "cuda": CUDA, "opencl": 4, "wgpu": 15}
_OTHER_TYPE = 12
# Page-locked memory of CUDA and ROCm is host memory, and managed memory is CUDA's.
_SAME_AS = {3: 1, 11: 1, 13: CUDA}


def dl_device(place: Place) -> tuple[int, int]:
    if place.dlpack is not None and not place.is_host:
        return place.dlpack.dl_device
    return _TYPES.get(place.device.kind, _OTHER_TYPE), place.device.index


def place_of(device: tuple[int, int]) -> Place:
    """Return the place that can take memory by address from a DLPack device."""
    code, index = _SAME_AS.get(device[0], device[0]), device[1]
    if code == capsules.CPU[0]:
        return host()
    known = [place for place in opened() if dl_device(place) == (code, index)]
    known = known or [find(f"{kind}:{index}") for kind in _TYPES if _TYPES[kind] == code]
    for place in known:
        if place.dlpack is not None and place.adoption is not None:
            return place
    raise DeviceUnavailableError(
        f"No open device takes memory of DLPack device type {code}, id {index}. "
        "Name that device with device=, or adopt the buffer with from_native()."
    )


def numbered_queue(place: Place, number: int | None) -> Queue:
    assert place.dlpack is not None
    return Queue(place.engine, place.engine.offer(place.dlpack.numbered_stream, number))


def stream_number(queue: Queue | None, place: Place) -> int | None:
    if queue is None or place.dlpack is None:
        return None
    return place.engine.attempt(place.dlpack.stream_number, queue.stream)


def lend(region: Region, consumer: Queue | None) -> int:
    """Order `consumer` after our work on device memory, and return the allocation's address."""
    allocation, place = region.allocation, region.allocation.place
    if place.dlpack is None:
        raise CopyRequiredError(
            f"Memory on {place.device} has no address that another library could use. "
            "Copy it with cpu(), or use native()."
        )
    place.engine.queue()  # Raises in a forked child.
    if not allocation.block.size:
        return 0
    address = place.engine.attempt(place.dlpack.address, allocation.block.handle)
    if consumer is not None:
        ordering.follow(consumer, region.extent(), write=not region.readonly)
    allocation.block.exported = True
    exports.remember(region, address)
    return address


def receive(region: Region, producer: Queue | None) -> None:
    """Order all later use of imported memory after the work so far on `producer`."""
    if producer is not None and region.size:
        ordering.mark(producer, region.extent(), None, keep=False)
