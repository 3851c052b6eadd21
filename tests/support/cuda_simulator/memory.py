"""Simulated memory.

Device addresses lie outside the host's address space and are never reused, so the host cannot
read through one, and a stale one is always recognised.
"""

import bisect
import threading
from collections import deque
from dataclasses import dataclass

import numpy as np

from storage_core._memory.allocation import address_of
from tests.support.cuda_simulator.errors import OUT_OF_MEMORY, CUDARuntimeError, require

PINNED = "pinned"
NEW, FREED = 0xCD, 0xDD
FIRST_DEVICE_ADDRESS = 1 << 60
ALIGNMENT = 256
# Poisoning only the ends of a huge block leaves the rest of its pages untouched.
POISONED_EDGE = 8 << 20


@dataclass(eq=False)
class Block:
    place: object  # a device index, or PINNED
    address: int
    data: np.ndarray
    users: int = 0  # queued operations
    # If it is from the stream-ordered pool: the stream, and the operation that allocates it.
    queue: object = None
    allocation: object = None

    def poison(self, value):
        self.data[:POISONED_EDGE] = value
        self.data[max(POISONED_EDGE, len(self.data) - POISONED_EDGE) :] = value


@dataclass
class Span:
    """Bytes that one operation uses. Pageable memory has no block."""

    address: int
    data: object
    block: Block | None = None

    def array(self):
        return np.frombuffer(self.data, np.uint8)

    def overlaps(self, other):
        return self.address < other.address + len(
            other.data
        ) and other.address < self.address + len(self.data)


class Memory:
    _lent = threading.local()  # Shared, since CUDA's and ROCm's plugins name host buffers alike.

    def __init__(self):
        self.capacity = {0: 8 << 30, 1: 8 << 30, PINNED: 2 << 30}
        self.used = dict.fromkeys(self.capacity, 0)
        self.blocks = {}
        self._addresses = []
        self._next_address = FIRST_DEVICE_ADDRESS
        # Lately freed pinned blocks stay mapped, so that a stale view reads poison.
        self._freed_pinned = deque(maxlen=4)

    def allocate(self, place, nbytes):
        require(nbytes > 0, "an allocation of no bytes")
        if self.used[place] + nbytes > self.capacity[place]:
            raise CUDARuntimeError(OUT_OF_MEMORY)
        padded = np.empty(nbytes + ALIGNMENT, np.uint8)
        data = padded[-address_of(padded) % ALIGNMENT :][:nbytes]
        if place == PINNED:
            address = address_of(data)
        else:
            address = self._next_address
            self._next_address += (nbytes // ALIGNMENT + 2) * ALIGNMENT
        block = self.blocks[address] = Block(place, address, data)
        block.poison(NEW)
        bisect.insort(self._addresses, address)
        self.used[place] += nbytes
        return address

    def free(self, place, address):
        block = self.blocks.get(address)
        require(block, f"{address:#x} is freed twice, or is not the start of a block")
        require(block.place == place, f"wrong device: a block of {block.place} freed on {place}")
        require(not block.users, f"{address:#x} is freed while queued work still uses it")
        del self.blocks[address]
        del self._addresses[bisect.bisect_left(self._addresses, address)]
        self.used[place] -= len(block.data)
        # Nothing can reach the bytes of a freed device block.
        if place == PINNED:
            block.poison(FREED)
            self._freed_pinned.append(block)

    def find(self, address):
        position = bisect.bisect_right(self._addresses, address)
        block = self.blocks[self._addresses[position - 1]] if position else None
        return block if block and address < block.address + len(block.data) else None

    def device_span(self, device, address, nbytes=None):
        """Return some bytes of a device, or all from `address` to the end of its block."""
        require(address >= FIRST_DEVICE_ADDRESS, f"wrong kind: {address:#x} is host memory")
        block = self.find(address)
        require(block, f"use after free, or out of range: no block holds {address:#x}")
        require(block.place == device, f"wrong device: memory of {block.place} used on {device}")
        nbytes = block.address + len(block.data) - address if nbytes is None else nbytes
        return self._span_of(block, address, nbytes)

    def host_span(self, address, nbytes):
        require(address < FIRST_DEVICE_ADDRESS, f"wrong kind: {address:#x} is device memory")
        lent = vars(self._lent).pop("span", None)
        if block := self.find(address):
            return self._span_of(block, address, nbytes)
        for freed in self._freed_pinned:
            inside = 0 <= address - freed.address < len(freed.data)
            require(not inside, f"use after free: {address:#x} was pinned memory")
        require(lent and lent.address == address, f"{address:#x} is no known host buffer")
        require(nbytes == len(lent.data), f"out of range: {nbytes} bytes of a host buffer")
        return lent

    def lend(self, view):
        """Return a host buffer's address for the next copy, which will keep the buffer alive.

        A missing wait then shows as wrong values, and cannot corrupt the test process.
        """
        self._lent.span = Span(address_of(np.frombuffer(view, np.uint8)), view)
        return self._lent.span.address

    def _span_of(self, block, address, nbytes):
        start = address - block.address
        require(nbytes > 0, "work on no bytes")
        require(
            start + nbytes <= len(block.data),
            f"out of range: {nbytes} bytes at {start} in a block of {len(block.data)}",
        )
        return Span(address, block.data[start : start + nbytes], block)
