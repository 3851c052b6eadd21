"""Size-class cache of freed blocks for one device.

A block is handed out again only when its work has finished, or is all on the taker's own stream.
Nothing waits for the device, allocates or frees while it holds the lock.
"""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from itertools import islice
from operator import attrgetter

from storage_core._base import cython
from storage_core._base.locks import lock
from storage_core._base.sizes import MIB, format_bytes
from storage_core._device.context import DeviceContext
from storage_core._device.streams import StreamState
from storage_core._memory.block import Block
from storage_core._memory.exported import ExportedBlocks
from storage_core._memory.lost_blocks import give_back_if_lost
from storage_core.backend import DeviceInfo
from storage_core.errors import OutOfMemoryError

UNLIMITED = sys.maxsize
# How many busy blocks an allocation asks the driver about, so that its cost stays bounded.
_MOST_POLLS = 16
# How many blocks are freed at a time, so that emptying a large cache needs no long list.
_BATCH = 64
# A request may take a larger block. The unused bytes, or slack, cannot be reclaimed while it lives.
# So a small request takes up to 1.5 times its size, a medium one 1.25, and a large one no more.
_SMALL, _MEDIUM = MIB, 16 * MIB
# All live blocks together hold at most this much slack, or a 256th of the device.
_MOST_SLACK = 64 * MIB
# How long an allocation waits for a stream that makes no progress, before it lets the cache grow.
_STALL_SECONDS = 1.0


class Pool:
    """The blocks of one device, or the host blocks that it has pinned.

    Attributes:
        returned: Where dropped blocks are left, since a finalizer may not lock or call a driver.
            They count as allocated until the next call takes them in.
        allocated: The bytes of live blocks, each counted as its request rounded to a size class.
        slack: What the live blocks hold beyond that.
    """

    def __init__(
        self,
        name: str,
        context: DeviceContext,
        info: DeviceInfo,
        create: Callable[[int], Block],
        pinned_floor: int = 0,
        users: Callable[[], list[DeviceContext]] | None = None,
    ) -> None:
        """`pinned_floor` marks a pool of pinned memory, which may always cache that much.

        `users` lists the devices that can reach the memory, if others than `context` can.
        """
        self.returned: deque[Block] = deque()
        # Bound once, since compiled code is slow to look a method up.
        self.give_back, self._next_returned = self.returned.append, self.returned.popleft
        self.lock = lock
        self.allocated = self.cached = self.slack = self.peak = self.hits = self.misses = 0
        self.name = name
        self._context = context
        self._create = create
        self._pinned_floor = self._floor = pinned_floor
        self._exported = ExportedBlocks(users or (lambda: [context]))
        self._total = min(info.total_bytes or UNLIMITED, UNLIMITED)
        self._largest = min(info.max_allocation or UNLIMITED, UNLIMITED)
        self._most_cached = self._total // 8
        self._buckets: dict[int, deque[Block]] = {}  # By size, each with its oldest block first.
        self.clock = 0  # Counts the returned blocks, and so gives each its age.

    def size_for(self, nbytes: int) -> int:
        """Return the size of the block that a request gets."""
        if nbytes > self._largest:
            raise OutOfMemoryError(
                f"{self.name} cannot allocate {format_bytes(nbytes)}: its largest allocation is "
                f"{format_bytes(self._largest)}. Split the data."
            )
        return self.size_class(nbytes)

    def reuse(self, nbytes: int, size: int, allow_slack: bool) -> Block | None:
        """Return a cached block for a request, if one suits it."""
        try:
            self.lock.acquire()
            block = self._cache_returned(size)
            if block is None:
                bucket = self._buckets.get(size)
                newest = bucket[-1] if bucket else None
                if newest is not None and newest.pending is None:
                    block = bucket.pop()  # type: ignore[union-attr]
                else:
                    block = self._search(size, size + self._slack_allowed(size) * allow_slack)
            if block is not None:
                block.requested, block.slack, block.age = nbytes, block.size - size, 0
                self.cached -= block.size
                self.slack += block.slack
                self.allocated += size
                self.hits += 1
                if self.allocated > self.peak:
                    self.peak = self.allocated
        finally:
            try:
                self.lock.release()
            except RuntimeError:  # Ctrl-C ended the wait for the lock.
                pass
        # Trimming comes second, since it might free the very block that is wanted.
        if self.cached and self._excess() > 0:
            try:
                self.free_idle(self._excess(), _MOST_POLLS)
            except BaseException:
                if block is not None:
                    self.give_back(block)
                raise
        return block

    def wait_to_reuse(self, size: int) -> bool:
        """Wait where that is better than a new block, and say whether to try `reuse` again."""
        if self._exported.wait_if_due(size, self._excess() > 0):
            return True
        if self._excess() > 0:
            self._wait_for_backlog(size)
        return False

    def create(self, nbytes: int, size: int, fits: Callable[[], bool]) -> Block | None:
        """Get a new block from the backend, if it `fits` beside all others at that moment."""
        reserved = 0
        try:
            with self.lock:
                if not fits():
                    return None
                self.allocated += size
                reserved = size
            block = self._create(size)
            if not cython.compiled:
                give_back_if_lost(block, self)
        except BaseException:
            with self.lock:
                self.allocated -= reserved
            raise
        block.requested = nbytes
        with self.lock:
            self.peak = max(self.peak, self.allocated)
            self.misses += 1
        return block

    def changes(self) -> int:
        """Count the blocks taken and returned, which shows a change that `allocated` may hide."""
        return self.hits + self.misses + self.clock

    def collect(self) -> None:
        """Take in the returned blocks, and free idle ones until the cache is within its bound."""
        with self.lock:
            self._cache_returned()
        self.free_idle(self._excess())

    def empty(self) -> None:
        """Wait for the work on the cached blocks, and free them."""
        self._floor = self._pinned_floor
        self.reclaim(UNLIMITED)

    def reclaim(self, nbytes: int) -> None:
        """Free that much of the cache: idle blocks first, and then busy ones as they finish."""
        with self.lock:
            self._cache_returned()
            nbytes = min(nbytes, self.cached)
        nbytes -= self.free_idle(nbytes)
        while nbytes > 0:
            with self.lock:
                oldest = self._oldest(_BATCH)
                if not oldest:
                    self.cached = 0  # Ctrl-C can leave the count ahead of the blocks.
                    return
                events = [(block.size, block.events()) for block in oldest]
            awaited = 0
            for size, pending in events:
                for event in pending:
                    event.synchronize()
                awaited += size
                if awaited >= nbytes:
                    break
            self.free_idle(awaited)
            nbytes -= awaited

    def in_use(self) -> int:
        """Return `allocated`, less the blocks that have been dropped since the last call."""
        with self.lock:
            self._cache_returned()
            return self.allocated

    def cached_since(self, low: int, high: int, least_size: int) -> list[Block]:
        """List the large cached blocks whose `age` lies in a range."""
        with self.lock:
            large = self._heads(UNLIMITED, least_size)
        return [one for one in large if low < one.age <= high]

    def restart(self) -> None:
        """Empty the cache of a forked child. Another thread may have been in the middle of it."""
        self.cached = sum([block.size for bucket in self._buckets.values() for block in bucket])
        self.empty()

    def size_class(self, nbytes: int) -> int:
        """Round up to a multiple of 64, then of 512, then to one of 16 steps in each doubling."""
        if nbytes <= 16384:
            mask = 63 if nbytes <= 512 else 511
        else:
            mask = (1 << (nbytes - 1).bit_length() - 5) - 1
        padding, largest = -nbytes & mask, self._largest
        return nbytes + padding if padding <= largest - nbytes else largest

    def _cache_returned(self, wanted: int = -1) -> Block | None:
        """Move the returned blocks into the cache, but hand on the last if it is `wanted`.

        That takes an idle block of this size, which still counts as cached.
        """
        returned = self.returned
        while returned:
            block = self._next_returned()
            if block.exported:
                room = min(self._exported.add(block), self._most_cached)
                self._floor = max(self._floor, room)
            size = block.size
            self.allocated -= size - block.slack
            self.slack -= block.slack
            self.cached += size
            block.age = self.clock = self.clock + 1
            if size == wanted and block.pending is None and not returned:
                return block
            bucket = self._buckets.get(size)
            if bucket is None:
                bucket = self._buckets[size] = deque()
            bucket.append(block)
        return None

    def _search(self, size: int, largest: int) -> Block | None:
        """Remove and return the smallest cached block that suits a request."""
        # The host writes pinned memory, and no stream orders the host.
        stream = None if self._pinned_floor else self._context.current_stream()
        while True:
            bucket = self._buckets.get(size)
            if bucket:
                newest = bucket[-1]
                if _is_reusable_on(newest, stream) and _remove(bucket, newest):
                    return newest
                for block in _first(bucket, _MOST_POLLS):
                    if _is_reusable_on(block, stream) and _remove(bucket, block):
                        return block
            if size >= min(largest, self._largest):
                return None
            size = self.size_class(size + 1)
            if size > largest:
                return None

    def _slack_allowed(self, size: int) -> int:
        is_tight = self.allocated > self._total // 2 - size
        # A device of unknown size may be nearly full at any time.
        if is_tight or size > (_SMALL if self._total == UNLIMITED else _MEDIUM):
            return 0
        most = size // 2 if size <= _SMALL else size // 4
        return min(most, min(_MOST_SLACK, self._total // 256) - self.slack)

    def _excess(self) -> int:
        """Return how far the cache is beyond its bound."""
        bound = self.peak if self.peak < self._most_cached else self._most_cached
        if bound < self._floor:
            bound = self._floor
        return self.cached - bound

    def _wait_for_backlog(self, size: int) -> None:
        """Keep a host that runs ahead of its device from filling it with dropped, busy blocks."""
        while self.cached > max(max(self.peak, size) * 2, self._floor, MIB):
            with self.lock:
                oldest = self._oldest(1)
            if not oldest or not _finishes_soon(oldest[0]):
                return
            if not self.free_idle(self._excess(), _MOST_POLLS):
                return

    def _heads(self, count: int, above: int = 0, up_to: int = UNLIMITED) -> list[Block]:
        """List the `count` oldest blocks of each size in a range."""
        heads: list[Block] = []
        for size, bucket in list(self._buckets.items()):
            if above < size <= up_to:
                heads += _first(bucket, count)
        return heads

    def _oldest(self, count: int) -> list[Block]:
        return sorted(self._heads(count), key=attrgetter("age"))[:count]

    def _eviction_order(self, excess: int, count: int) -> list[Block]:
        """List the `count` oldest blocks, after those that should be freed sooner."""
        oldest = self._oldest(count)
        if not oldest:
            return []
        # A block too large ever to stay would otherwise push all the others out first.
        first = self._heads(_BATCH, above=self._most_cached)
        # The peak counts no slack. Where the slack of small blocks explains the excess they go
        # first, or a loop would lose its large block on every turn.
        small = [block for block in self._heads(_BATCH, up_to=oldest[0].size // 8) if block.slack]
        if sum([block.slack for block in small]) >= excess:
            first += small
        return list(dict.fromkeys(first + oldest))

    def free_idle(self, nbytes: int, most_polls: int = UNLIMITED) -> int:
        """Free about `nbytes` of the oldest idle blocks, and return how much that came to."""
        freed, busy = 0, set[Block]()
        while freed < nbytes and len(busy) < most_polls:
            # The stack frees each block after the lock is released, even if one `free` raises.
            with ExitStack() as frees, self.lock:
                batch = self._take_idle(nbytes - freed, busy, most_polls, frees)
            if batch is None:
                break
            freed += batch
        return freed

    def _take_idle(
        self, nbytes: int, busy: set[Block], most_polls: int, frees: ExitStack
    ) -> int | None:
        """Move a batch of idle blocks to `frees`. Return their bytes, or None if all are `busy`."""
        order, taken = self._eviction_order(nbytes, _BATCH + 2 * len(busy)), 0
        candidates = [block for block in order if block not in busy]
        for block in candidates:
            is_wanted = taken < nbytes or block.size > self._most_cached
            if not is_wanted or len(busy) >= most_polls:
                break
            if not block.is_idle():
                busy.add(block)
            elif _remove(self._buckets[block.size], block):
                owner, block.owner, block.age = block.owner, None, 0
                self.cached -= block.size
                taken += block.size
                frees.callback(self._context.call_once, owner.free)
        return taken if candidates else None


def _first(bucket: deque[Block], count: int) -> list[Block]:
    try:
        return list(islice(bucket, count))
    except RuntimeError:  # A finalizer changed the bucket as the iterator was made.
        return list(islice(bucket.copy(), count))


def _remove(bucket: deque[Block], block: Block) -> bool:
    """Take a block out, unless a finalizer that ran since it was chosen has taken it."""
    if bucket and bucket[-1] is block:
        bucket.pop()
        return True
    try:
        bucket.remove(block)
    except ValueError:
        return False
    return True


def _is_reusable_on(block: Block, stream: StreamState | None) -> bool:
    """Say whether work on `stream` may start on a cached block."""
    if stream is not None and block.stream is stream:
        # Work from before a failure is waited out, so that its error cannot reach the next owner.
        failed_at = stream.failed_at
        if not failed_at or min([event.number for event in block.events()], default=0) > failed_at:
            return True
    return block.is_idle()


def _finishes_soon(block: Block) -> bool:
    """Wait for a block's work, unless its stream stands still: it may be waiting for our caller."""
    for event in block.events():
        stream = event.stream
        if not event.finishes_within(0 if stream.stalled_at == stream.reached else _STALL_SECONDS):
            stream.stalled_at = stream.reached
            return False
    return True
