"""Size-class cache of the freed blocks of one device, with its limit and its counts.

A block is handed out again only when its work has ended, or is all on the taker's own stream.
Nothing waits for the device, allocates or frees while it holds the lock.
"""

from __future__ import annotations

import sys
import threading
from collections import OrderedDict, deque
from collections.abc import Callable
from contextlib import ExitStack
from itertools import islice

from storage_core.backend import DeviceInfo
from storage_core.errors import OutOfMemoryError
from storage_core.memory.block import Block, Mark
from storage_core.memory.engine import Engine, Fence, Queue
from storage_core.memory.lifetimes import Lease
from storage_core.sizes import format_bytes

UNLIMITED = sys.maxsize
# How many of a size's oldest blocks to ask the driver about before allocating instead.
_PATIENCE = 16


class Pool:
    """The blocks of one device, or the host blocks that it has pinned.

    Attributes:
        returned: The leases of freed allocations, since freeing one may not lock or call a driver.
            Their blocks count as allocated until they are collected.
    """

    def __init__(
        self,
        name: str,
        engine: Engine,
        info: DeviceInfo,
        create: Callable[[int], Block],
        *,
        pinned_floor: int = 0,
    ) -> None:
        """`pinned_floor` marks a pool of pinned memory, which may always cache that much."""
        self.returned: deque[Lease] = deque()
        self.lock = threading.RLock()
        self.allocated = self.cached = self.peak = self.hits = self.misses = 0
        self.limit = UNLIMITED
        self._name = name
        self._engine = engine
        self._create = create
        self._pinned_floor = pinned_floor
        self._largest = min(info.max_allocation or UNLIMITED, UNLIMITED)
        self._most_cached = (info.total_bytes or UNLIMITED) // 8
        self._by_size: dict[int, OrderedDict[Block, None]] = {}
        self._by_age: OrderedDict[Block, None] = OrderedDict()
        # Were a block reachable only through a dead cycle, the collector would finalize its handle.
        self._blocks: set[Block] = set()
        self._parents_marks: list[Mark] = []

    def take(self, nbytes: int) -> Block:
        # Sixteen classes to each doubling waste at most 6.25%.
        mask = 511 if nbytes <= 16384 else (1 << (nbytes - 1).bit_length() - 5) - 1
        size = nbytes + mask & ~mask
        returned = self.returned
        if len(returned) == 1 and self.limit == UNLIMITED:
            # A loop gets back the block that it just dropped. No count changes, so no lock.
            # Under a limit, another thread could be refused for a block that we only look at.
            try:
                block: Block = returned.pop().block
            except IndexError:
                pass
            else:
                if block.size == size and not block.marks and not block.exported:
                    self.hits += 1
                    return block
                returned.append(block.lease)
        if nbytes > self._largest:
            raise OutOfMemoryError(
                f"{self._name} cannot allocate {format_bytes(nbytes)}: its largest allocation is "
                f"{format_bytes(self._largest)}. Split the data."
            )
        size = min(size, self._largest)
        return self._reuse(size) or self._allocate(size)

    def collect(self) -> None:
        """Take in the returned blocks, and free idle ones until the cache is within its bound."""
        with self.lock:
            self._take_in()
        if self._excess() > 0:
            self._evict(self._excess)

    def empty(self) -> None:
        """Wait for the work on the cached blocks, and free them."""
        with self.lock:
            self._take_in()
            fences = [mark.fence for block in self._by_age for mark in block.marks]
        for fence in fences:
            fence.wait()
        self._evict(lambda: self.cached)

    def restart(self) -> None:
        """Empty the cache of a forked child. Another thread may have been in the middle of it."""
        self.lock = threading.RLock()
        dropped = {*self._by_age, *(lease.block for lease in self.returned)}
        for collection in (self._by_age, self._by_size, self.returned):
            collection.clear()
        for block in self._blocks:
            # That work goes on in the parent alone, and even dropping its events calls the driver.
            self._parents_marks += block.marks
            block.marks = ()
        self._blocks -= dropped
        self.allocated, self.cached = sum(block.size for block in self._blocks), 0
        for block in dropped:
            del block.lease
            self._engine.attempt(block.owner.free)

    def _reuse(self, size: int) -> Block | None:
        # The host writes pinned memory, and no stream orders the host.
        queue = None if self._pinned_floor else self._engine.queue()
        with self.lock:
            self._take_in()
        # Trimming first would free the very block that is wanted.
        block = self._claim(size, queue)
        try:
            if self._excess() > 0:
                self._evict(self._excess)
        except BaseException:
            if block is not None:
                self.returned.append(block.lease)
            raise
        return block

    def _claim(self, size: int, queue: Queue | None) -> Block | None:
        with self.lock:
            blocks = self._by_size.get(size)
            if not blocks or self.allocated + size > self.limit:
                return None
            block: Block | None = next(reversed(blocks))
            if block is not None and block.marks and not _suits(block, queue):
                block = next((b for b in list(islice(blocks, _PATIENCE)) if _suits(b, queue)), None)
            if block is not None:
                self._uncache(block)
                self.allocated += size
                self.peak = max(self.peak, self.allocated)
                self.hits += 1
            return block

    def _allocate(self, size: int) -> Block:
        if self._excess() > 0 and self._holds_exports():
            self._engine.synchronize()
            self.collect()
        self._reserve(size)
        try:
            try:
                block = self._create(size)
            except OutOfMemoryError:
                self.empty()
                block = self._create(size)
        except BaseException as error:
            with self.lock:
                self.allocated -= size
            if isinstance(error, OutOfMemoryError):
                full = self._refusal(
                    size, "the memory is full. Drop some storages or ask for less."
                )
                raise full from error.__cause__
            raise
        with self.lock:
            self._blocks.add(block)
            self.peak = max(self.peak, self.allocated)
            self.misses += 1
        return block

    def _reserve(self, size: int) -> None:
        while True:
            with self.lock:
                if self.allocated + self.cached + size <= self.limit:
                    self.allocated += size
                    return
                if not self.cached and not self.returned:
                    break
            self.empty()
        if self.limit == UNLIMITED:
            raise self._refusal(size, "no address space is that large.")
        raise self._refusal(
            size,
            f"the limit is {format_bytes(self.limit)}. "
            "Drop some storages or raise the limit with set_limit().",
        )

    def _refusal(self, size: int, reason: str) -> OutOfMemoryError:
        return OutOfMemoryError(
            f"{self._name} cannot allocate {format_bytes(size)}: "
            f"{format_bytes(self.allocated)} is in use and {reason}"
        )

    def _take_in(self) -> None:
        while self.returned:
            try:
                block = self.returned.popleft().block
            except IndexError:
                return
            if block.exported:
                block.marks += (Mark(0, block.size, True, Fence(self._engine, None)),)
                block.exported = False
            self.allocated -= block.size
            self.cached += block.size
            self._by_age[block] = None
            if block.size not in self._by_size:
                self._by_size[block.size] = OrderedDict()
            self._by_size[block.size][block] = None

    def _uncache(self, block: Block) -> None:
        del self._by_age[block], self._by_size[block.size][block]
        self.cached -= block.size

    def _excess(self) -> int:
        bound = max(min(self.peak, self._most_cached), self._pinned_floor)
        return self.cached - max(min(bound, self.limit - self.allocated), 0)

    def _holds_exports(self) -> bool:
        """Say whether a cached block awaits the whole device, which only a wait can tell."""
        with self.lock:
            return any(m.fence.queue is None for block in self._by_age for m in block.marks)

    def _evict(self, excess: Callable[[], int]) -> None:
        """Free the oldest idle blocks until nothing is in excess."""
        # The stack frees each block, after the lock is released, even if another's `free` raises.
        with ExitStack() as frees, self.lock:
            # A block too large ever to stay would otherwise push all the others out first.
            sizes = [size for size in self._by_size if size > self._most_cached]
            victims = {b: None for size in sizes for b in self._by_size[size] if b.is_idle()}
            wanted = excess() - sum(block.size for block in victims)
            for block in self._by_age:
                if wanted <= 0:
                    break
                if block not in victims and block.is_idle():
                    victims[block] = None
                    wanted -= block.size
            for block in victims:
                self._uncache(block)
                self._blocks.discard(block)
                del block.lease  # The two refer to each other.
                frees.callback(self._engine.attempt, block.owner.free)


def _suits(block: Block, queue: Queue | None) -> bool:
    """Say whether work on `queue` may start on a cached block."""
    if queue is not None and all(m.fence.queue is queue and not m.fence.ended for m in block.marks):
        return True
    return block.is_idle()
