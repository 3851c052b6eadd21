"""Copies between devices, which share no context, by uploading from a mapping of the source."""

from types import NotImplementedType
from weakref import WeakKeyDictionary

from storage_core_opencl.buffers import Adoption, Handle
from storage_core_opencl.device import Device
from storage_core_opencl.errors import may_run_out_of_memory
from storage_core_opencl.mapping import Mapping
from storage_core_opencl.streams import Stream


class PeerCopy:
    """The `PeerCopy` capability."""

    def __init__(self) -> None:
        self._mappers: WeakKeyDictionary[Stream, dict[Device, Stream]] = WeakKeyDictionary()

    @may_run_out_of_memory
    def copy_peer(
        self,
        target: Handle,
        offset: int,
        source: Handle,
        source_offset: int,
        nbytes: int,
        stream: Stream,
    ) -> NotImplementedType | None:
        if not source.device.shares_host_memory:
            # Mapping would download all of it at once, whereas the core's staging is bounded.
            return NotImplemented  # type: ignore[no-any-return]

        # The two streams take turns: map, upload, unmap. The host waits for none of them.
        mapper = self._mapper(stream, source.device)
        mapper.wait(stream.record())

        # PoCL matches an unmap to the oldest mapping at its address. With two open on different
        # queues, it can free one that is yet to be made, and crash. If Ctrl-C or an error keeps our
        # unmap from being queued, the claim stays, and later copies from that place are staged.
        buffer, start = Adoption.locate(source)
        claims, place, claim = source.device.claims, (buffer, start + source_offset), object()
        if claims.setdefault(place, claim) is not claim:
            return NotImplemented  # type: ignore[no-any-return]
        mapping = Mapping(mapper.native, source.native, source_offset, nbytes, write=False)
        try:
            stream.wait(mapper.record())
            target.write(offset, mapping.array.data, stream)
        finally:
            mapper.wait(stream.record())
            mapping.unmap()
            del claims[place]
            stream.wait(mapper.record())
        return None

    def _mapper(self, stream: Stream, device: Device) -> Stream:
        """Return the stream of `device` that maps for `stream` alone, and so delays no other."""
        mappers = self._mappers.setdefault(stream, {})
        if device not in mappers:
            mappers[device] = device.streams.create()
        return mappers[device]
