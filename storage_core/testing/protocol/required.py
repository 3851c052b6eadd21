"""The six required methods."""

from __future__ import annotations

import itertools
import time
from functools import partial

import numpy as np
import pytest

from storage_core._base.sizes import format_bytes
from storage_core.backend import DeviceInfo
from storage_core.testing.probe import DeviceTests, Probe
from storage_core.testing.rules import require, require_bits, require_error
from storage_core.testing.samples import MIB, Array, noise, patched
from storage_core.testing.threads import together

SIZE = 1031
MOST_FILLED = 1024 * MIB
RANGES = [
    *itertools.product((0, 1, 2, 3, 4, 7, 64), (1, 2, 3, 4, 5, 8, 33, 256)),
    (SIZE - 1, 1),
    (SIZE - 6, 6),
    (1, SIZE - 1),
]
"""Offsets and lengths that start and end at every position in a word, and at the block's end."""


def require_only_range(after: Array, before: Array, offset: int, data: Array, call: str) -> None:
    """Check that a call changed the bytes at `offset` into `data`, and no others."""
    case = f"{data.nbytes} bytes at offset {offset}"
    inside = after[offset : offset + data.nbytes]
    require_bits(inside, data.view("uint8"), f"{call} puts the right bytes at its offset", case)
    expected = patched(before, offset, data)
    require_bits(after, expected, f"{call} changes nothing outside its range", case)


class RequiredTests(DeviceTests):
    def test_devices_are_described(self, probe: Probe) -> None:
        infos = list(probe.context.backend.devices())
        for info in infos:
            described = isinstance(info, DeviceInfo) and isinstance(info.name, str) and info.name
            require(described, "devices gives a named DeviceInfo for each device", repr(info))
            for size in (info.total_bytes, info.max_allocation):
                valid = size is None or (isinstance(size, int) and size > 0)
                require(valid, "a device's sizes are positive integers or None", repr(info))
        names = [info.name for info in infos]
        again = [info.name for info in probe.context.backend.devices()]
        require(again == names, "devices keep their numbers", f"{names}, then {again}")

    def test_allocate_gives_at_least_the_size_asked_for(self, probe: Probe) -> None:
        for nbytes in (1, 2, 3, 5, 64, SIZE, 4096, 65_537):
            block = probe.allocate(nbytes)
            require(
                block.nbytes >= nbytes,
                "a handle's nbytes is at least what was asked for",
                f"asked for {nbytes}, got {block.nbytes}",
            )
            require(hasattr(block, "native"), "a handle has the attribute native", repr(block))

    def test_free_gives_the_memory_back(self, probe: Probe) -> None:
        total = probe.context.info.total_bytes
        if total is None:
            pytest.skip(f"{self.device} states no size, so a leak would not show")
        nbytes, deadline = max(probe.affordable(256 * MIB), 1), time.monotonic() + 1
        freed: list[object] = []
        for count in range(total * 5 // 4 // nbytes + 1):
            if time.monotonic() > deadline:
                pytest.skip(f"{self.device} takes too long to allocate all of its memory")
            try:
                block = probe.allocate(nbytes)
                probe.write(block, nbytes - 1, noise(1))
            except MemoryError as error:
                evidence = f"{count} blocks of {format_bytes(nbytes)} were freed, then: {error!r}"
                require(not freed, "free gives the memory back", evidence)
                pytest.skip(f"{self.device} has no room for {format_bytes(nbytes)}")
            probe.free(block)
            freed.append(block)  # So that only `free` can have released it.

    def test_allocate_raises_memory_error_when_full(self, probe: Probe) -> None:
        if probe.context.info.max_allocation is not None:
            pytest.skip(f"{self.device} states a max_allocation, so the core refuses for it")
        with require_error("allocate raises MemoryError when the device is full", MemoryError):
            probe.allocate(2**60)

    def test_a_device_that_fills_up_raises_memory_error(self, probe: Probe) -> None:
        total = probe.context.info.total_bytes
        if total is None or total > MOST_FILLED:
            stated = "no size" if total is None else format_bytes(total)
            pytest.skip(f"{self.device} states {stated}, and only 1 GiB or less is filled")
        probe.context.make_room()
        nbytes, blocks = max(probe.affordable(total), 1), []
        rule = "a full device raises MemoryError, from allocate or from a block's first use"
        with require_error(rule, MemoryError):
            # Drivers may commit memory only when it is used, and may state a little too little.
            for _ in range(total * 5 // 4 // nbytes + 1):
                blocks.append(probe.allocate(nbytes))
                probe.write(blocks[-1], nbytes - 1, noise(1))
            pytest.skip(f"{self.device} gave more than the {format_bytes(total)} that it states")
        for block in blocks:
            probe.free(block)
        try:
            probe.write(probe.allocate(nbytes), nbytes - 1, noise(1))
        except MemoryError as error:
            require(not blocks, "free gives a full device its memory back", f"got {error!r}")

    def test_read_is_complete_on_return(self, probe: Probe) -> None:
        data, target = noise(probe.affordable(MIB)), noise(probe.affordable(MIB), seed=1)
        probe.filled(data).read(0, target.data, probe.stream)
        probe.settle()
        # A copy that is still running has not reached the end, so look there first.
        tail = target[-64:].copy()
        rule = "read is complete on return, or once its stream is synchronized"
        require_bits(tail, data[-64:], rule, "the last 64 bytes")
        require_bits(target, data, rule)

    def test_write_is_complete_on_return(self, probe: Probe) -> None:
        data = noise(probe.affordable(MIB))
        source = data.copy()
        block = probe.filled(source)
        source[-64:] = 0
        source[:] = 0
        rule = "write is complete on return, or once its stream is synchronized"
        require_bits(probe.read(block, 0, data.nbytes), data, rule, "the source was then zeroed")

    def test_copy_is_complete_on_return(self, probe: Probe) -> None:
        data = noise(SIZE)
        source, target = probe.filled(data), probe.filled(~data)
        probe.copy(target, 0, source, 0, SIZE)
        probe.write(source, 0, np.zeros_like(data))
        rule = "copy_from is complete on return, or once its stream is synchronized"
        require_bits(probe.read(target, 0, SIZE), data, rule, "the source was then zeroed")

    def test_blocks_of_any_size_keep_their_bytes(self, probe: Probe) -> None:
        for nbytes in (1, 2, 3, 4, 5, 63, 64, 65, 4097):
            data = noise(nbytes, seed=nbytes)
            got = probe.read(probe.filled(data), 0, nbytes)
            require_bits(got, data, "read gives back what write stored", f"{nbytes} bytes")

    def test_write_takes_a_read_only_or_unaligned_source(self, probe: Probe) -> None:
        source = np.frombuffer(noise(SIZE + 1).tobytes(), "uint8", offset=1)
        got = probe.read(probe.filled(source), 0, SIZE)
        require_bits(got, source, "write takes any flat source, even a read-only one")

    def test_write_changes_exactly_its_range(self, probe: Probe) -> None:
        before = noise(SIZE)
        block = probe.allocate(SIZE)
        for offset, nbytes in RANGES:
            data = ~before[offset : offset + nbytes]
            probe.write(block, 0, before)
            probe.write(block, offset, data)
            require_only_range(probe.read(block, 0, SIZE), before, offset, data, "write")

    def test_read_gives_exactly_its_range(self, probe: Probe) -> None:
        data = noise(SIZE)
        block = probe.filled(data)
        for offset, nbytes in RANGES:
            before = np.pad(~data[offset : offset + nbytes], 19, constant_values=0xA5)
            host = before.copy()
            block.read(offset, host[19:-19].data, probe.stream)
            probe.settle()
            case, wanted = f"{nbytes} bytes at offset {offset}", data[offset : offset + nbytes]
            require_bits(host[19:-19], wanted, "read gives the bytes at its offset", case)
            require_bits(host, patched(before, 19, wanted), "read stays inside its target", case)
        require_bits(probe.read(block, 0, SIZE), data, "read leaves the block as it was")

    def test_copy_changes_exactly_its_range(self, probe: Probe) -> None:
        before = noise(SIZE)
        source, target = probe.allocate(SIZE), probe.allocate(SIZE)
        for offset, nbytes in RANGES:
            data = ~np.roll(before, -offset)
            probe.write(source, 0, data)
            probe.write(target, 0, before)
            probe.copy(target, offset, source, 0, nbytes)
            after = probe.read(target, 0, SIZE)
            require_only_range(after, before, offset, data[:nbytes], "copy_from")

    def test_copy_starts_at_the_source_offset(self, probe: Probe) -> None:
        data = noise(SIZE)
        source, target = probe.filled(data), probe.allocate(SIZE)
        for start, offset, nbytes in itertools.product((1, 2, 3, 4, 700), range(4), (2, 12, 331)):
            probe.copy(target, offset, source, start, nbytes)
            require_bits(
                probe.read(target, offset, nbytes),
                data[start : start + nbytes],
                "copy_from takes the bytes at its source offset",
                f"{nbytes} bytes from offset {start} to offset {offset}",
            )
        require_bits(probe.read(source, 0, SIZE), data, "copy_from leaves its source as it was")

    def test_copy_works_within_one_block(self, probe: Probe) -> None:
        data = noise(SIZE)
        for offset, start, nbytes in [(0, 512, 512), (512, 0, 512), (1, 2, 1), (334, 1, 333)]:
            block = probe.filled(data)
            probe.copy(block, offset, block, start, nbytes)
            require_bits(
                probe.read(block, 0, SIZE),
                patched(data, offset, data[start : start + nbytes]),
                "copy_from works between disjoint ranges of one handle",
                f"{nbytes} bytes from offset {start} to offset {offset}",
            )

    def test_large_transfers_arrive_whole(self, probe: Probe) -> None:
        nbytes = probe.affordable(64 * MIB + 4099)
        data, last = noise(nbytes, seed=7), nbytes - 4096
        source, target = probe.allocate(nbytes), probe.allocate(nbytes)
        for block in (source, target):
            probe.write(block, last, ~data[last:])
        case = f"the end of {nbytes} bytes"

        probe.write(source, 0, data)
        require_bits(
            probe.read(source, last, 4096), data[last:], "a large write arrives whole", case
        )
        probe.copy(target, 0, source, 0, nbytes)
        require_bits(
            probe.read(target, last, 4096), data[last:], "a large copy_from arrives whole", case
        )
        got = probe.read(target, 0, nbytes)
        require_bits(got[last:], data[last:], "a large read arrives whole", case)
        require_bits(got, data, "a large write, copy_from and read keep every byte")

    def test_allocations_do_not_alias(self, probe: Probe) -> None:
        sizes = [1, 1, 3, 64, 64, 100, SIZE, 4096, 4096, probe.affordable(MIB) // 2] * 4
        contents = [noise(nbytes, seed=seed) for seed, nbytes in enumerate(sizes)]
        blocks = [probe.filled(data) for data in contents]
        for number, (block, data) in enumerate(zip(blocks, contents, strict=True)):
            got = probe.read(block, 0, data.nbytes)
            require_bits(got, data, "live allocations share no memory", f"allocation {number}")

    def test_free_leaves_other_allocations_alone(self, probe: Probe) -> None:
        contents = [noise(SIZE, seed=seed) for seed in range(6)]
        blocks = [probe.filled(data) for data in contents]
        for block in blocks[::2]:
            probe.free(block)
        for _ in range(4):
            probe.filled(noise(SIZE, seed=9))
        for block, data in zip(blocks[1::2], contents[1::2], strict=True):
            require_bits(probe.read(block, 0, SIZE), data, "free affects no other allocation")

    def test_threads_can_allocate_and_transfer_at_once(self, probe: Probe) -> None:
        def round_trips(seed: int) -> None:
            data = noise(SIZE + seed, seed=seed)
            for _ in range(8):
                got = probe.read(probe.filled(data), 0, data.nbytes)
                require_bits(got, data, "calls may come from any thread, at the same time")

        together(*(partial(round_trips, seed) for seed in range(4)))

    def test_threads_can_change_neighbouring_bytes(self, probe: Probe) -> None:
        data = noise(128)
        source, target = probe.filled(data), probe.filled(~data)

        def put(offset: int) -> None:
            if offset % 3:
                probe.write(target, offset, data[offset : offset + 1])
            else:
                probe.copy(target, offset, source, offset, 1)

        for word in range(0, data.nbytes, 4):
            together(*(partial(put, word + byte) for byte in range(4)))
        rule = "threads may change neighbouring bytes of one handle at the same time"
        require_bits(probe.read(target, 0, data.nbytes), data, rule)
