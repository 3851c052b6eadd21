"""The capabilities through which memory meets the host, other devices and other libraries."""

from __future__ import annotations

import numpy as np
import pytest

from storage_core import backend
from storage_core.testing.probe import DeviceTests, Probe
from storage_core.testing.protocol.required import SIZE
from storage_core.testing.protocol.streams import require_one_queue
from storage_core.testing.rules import require, require_bits, require_error
from storage_core.testing.samples import Array, noise


def flat_bytes(view: memoryview, nbytes: int, owner: str) -> Array:
    """Check a view that a backend handed out, and return its first `nbytes` as an array."""
    rule = f"{owner} is a flat, writable memoryview of the block's bytes"
    require(isinstance(view, memoryview), rule, f"it is a {type(view).__name__}")
    require(
        (view.ndim, view.itemsize, view.contiguous, view.readonly) == (1, 1, True, False)
        and view.nbytes >= nbytes,
        rule,
        f"shape {view.shape}, format {view.format!r}, readonly={view.readonly}",
    )
    return np.frombuffer(view, "uint8", nbytes)


def require_aligned(memory: Array, rule: str) -> None:
    require(memory.ctypes.data % 64 == 0, rule, f"the address is {memory.ctypes.data:#x}")


def require_beside(probe: Probe, name: str, *needed: str) -> None:
    lacking = ", ".join(sorted({*needed} - {*probe.context.capability_names()}))
    require(not lacking, f"{name} needs {' and '.join(needed)}", f"the device lacks {lacking}")


class ExchangeTests(DeviceTests):
    def test_the_runtime_stays_the_same(self, probe: Probe) -> None:
        runtime = probe.need(backend.Runtime)
        first, second = runtime.context, runtime.context
        require(first == second, "a device has one context", f"{first!r}, then {second!r}")

    def test_a_host_view_is_the_blocks_own_memory(self, probe: Probe) -> None:
        host, data = probe.need(backend.HostMemory), noise(SIZE)
        block = probe.filled(data)
        memory = flat_bytes(host.view(block), SIZE, "HostMemory.view")
        rule = "HostMemory.view shows the block itself, not a copy"
        require_bits(memory, data, rule)
        memory[:] = ~data
        require_bits(probe.read(block, 0, SIZE), ~data, rule)
        if probe.context.device.kind == "cpu":
            require_aligned(memory, "blocks of the kind cpu are 64-byte aligned")

    def test_mapped_ranges_are_written_after_earlier_work(self, probe: Probe) -> None:
        mapping, data = probe.need(backend.WriteMapping), noise(SIZE)
        block, expected = probe.filled(~data), data.copy()
        block.write(0, data.data, probe.stream)
        views = []
        for offset, nbytes in ((3, 200), (512, SIZE - 513)):
            view = mapping.map_for_writing(block, offset, nbytes, probe.stream)
            if view is not NotImplemented:
                views.append(view)
                memory = flat_bytes(view, nbytes, "what map_for_writing returns")
                rule = "map_for_writing returns exactly its range"
                require(view.nbytes == nbytes, rule, f"{view.nbytes} bytes for {nbytes}")
                if getattr(mapping, "keeps_contents", False):
                    rule = "with keeps_contents, a mapped range shows what it holds"
                    require_bits(memory, data[offset : offset + nbytes], rule)
                memory[:] = expected[offset : offset + nbytes] = noise(
                    nbytes, seed=offset % 256 + 1
                )
        for view in views:
            mapping.unmap_written(block, view, probe.stream)
        rule = "a mapped range is written after earlier work, and nothing else changes"
        require_bits(probe.read(block, 0, SIZE), expected, rule)

    def test_pinned_memory_is_aligned_and_takes_copies(self, probe: Probe) -> None:
        pinning, data = probe.need(backend.Pinning), noise(SIZE)
        blocks = [pinning.allocate(SIZE) for _ in range(4)]
        try:
            memories = [flat_bytes(block.view, SIZE, "PinnedHandle.view") for block in blocks]
            for memory in memories:
                require_aligned(memory, "pinned memory is 64-byte aligned")
                memory[:] = ~data
            source, target, *bystanders = memories
            source[:] = data
            probe.filled(source).read(0, target.data, probe.stream)
            probe.settle()
            require_bits(target, data, "the device copies to and from pinned memory")
            for memory in bystanders:
                require_bits(memory, ~data, "pinned blocks share no memory")
        finally:
            for block in blocks:
                block.free()

    def test_stage_from_is_a_size_or_none(self, probe: Probe) -> None:
        size = probe.need(backend.Pinning).stage_from
        valid = size is None or (isinstance(size, int) and size >= 0)
        require(valid, "Pinning.stage_from is a number of bytes or None", f"it is {size!r}")

    def test_an_adopted_buffer_is_not_copied(self, probe: Probe) -> None:
        adoption, data = probe.need(backend.Adoption), noise(SIZE)
        block = probe.filled(data)
        adopted = adoption.adopt(block.native, SIZE)
        rule = "adopt wraps the buffer itself, not a copy"
        require_bits(probe.read(adopted, 3, SIZE - 3), data[3:], rule)
        probe.write(adopted, 0, ~data)
        require_bits(probe.read(block, 0, SIZE), ~data, rule)

    def test_adopt_refuses_a_wrong_buffer(self, probe: Probe) -> None:
        adoption, block = probe.need(backend.Adoption), probe.allocate(SIZE)
        rule = "adopt raises TypeError or ValueError for anything but a buffer"
        with require_error(rule, TypeError, ValueError):
            adoption.adopt(object(), SIZE)
        # A bare address does not say how much memory lies behind it.
        if not isinstance(block.native, int):
            with require_error("adopt raises IndexError for a buffer too small", IndexError):
                adoption.adopt(block.native, block.nbytes + 4096)

    def test_locate_shows_which_handles_overlap(self, probe: Probe) -> None:
        adoption = probe.need(backend.Adoption)
        block, other = probe.allocate(SIZE), probe.allocate(SIZE)
        place, elsewhere = adoption.locate(block), adoption.locate(other)
        adopted = adoption.locate(adoption.adopt(block.native, SIZE))
        rule = "locate gives one place for every handle on a buffer"
        require(adopted in {place}, rule, f"{place} and {adopted}")
        apart = place[0] != elsewhere[0] or abs(place[1] - elsewhere[1]) >= SIZE
        require(apart, "locate keeps different buffers apart", f"{place} and {elsewhere}")

    def test_dlpack_addresses_lead_back_to_the_block(self, probe: Probe) -> None:
        dlpack, data = probe.need(backend.DLPack), noise(SIZE)
        require_beside(probe, "DLPack", "Streams", "Adoption")
        types = [type(part) for part in dlpack.dl_device]
        require(types == [int, int], "dl_device is two integers", repr(dlpack.dl_device))

        address = dlpack.address(probe.filled(data))
        index = dlpack.index_of(address + 16)
        require(index == probe.index, "index_of names the device of an address", f"got {index}")
        adopted = probe.need(backend.Adoption).adopt(address + 16, SIZE - 16)
        rule = "DLPack.address is the address of the handle's first byte"
        require_bits(probe.read(adopted, 0, SIZE - 16), data[16:], rule)

    def test_dlpack_stream_numbers_lead_back_to_the_stream(self, probe: Probe) -> None:
        dlpack = probe.need(backend.DLPack)
        if probe.context.capabilities[backend.StreamObjects] is not None:
            pytest.skip(f"{self.device} has StreamObjects in place of numbers")
        original = probe.need(backend.Streams).create()
        numbered = dlpack.numbered_stream(dlpack.stream_number(original))
        rule = "numbered_stream gives the stream with that number"
        require_one_queue(probe, original, numbered, rule)

    def test_stream_objects_lead_back_to_the_stream(self, probe: Probe) -> None:
        objects = probe.need(backend.StreamObjects)
        require_beside(probe, "StreamObjects", "DLPack")
        original = probe.need(backend.Streams).create()
        named = objects.named_stream(objects.stream_argument(original))
        rule = "named_stream gives the stream that its argument names"
        require_one_queue(probe, original, named, rule)

    def test_named_stream_refuses_what_is_not_a_stream(self, probe: Probe) -> None:
        objects = probe.need(backend.StreamObjects)
        rule = "named_stream raises TypeError or ValueError for anything but a stream"
        with require_error(rule, TypeError, ValueError):
            objects.named_stream(object())

    def test_wait_on_host_is_a_flag(self, probe: Probe) -> None:
        flag = probe.need(backend.HostWait).wait_on_host
        require_beside(probe, "HostWait", "DLPack")
        require(isinstance(flag, bool), "HostWait.wait_on_host is True or False", f"it is {flag!r}")

    def test_call_as_current_is_transparent(self, probe: Probe) -> None:
        current, calls = probe.need(backend.CurrentDevice), iter(range(9))
        results = [current.call_as_current(calls.__next__) for _ in range(2)]
        rule = "call_as_current calls its function once, and returns the result"
        require(results == [0, 1], rule, f"two calls of a counter gave {results}")
        with require_error("call_as_current lets its function's error through", KeyError):
            current.call_as_current({}.popitem)
