"""Orders work on the same bytes across streams and the host.

Queued work leaves a mark on each range that it touches, and later work first follows the marks
that conflict with it: on the device if both belong to one backend, and otherwise on the host.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from storage_core.forks import after_fork
from storage_core.memory.allocation import Span
from storage_core.memory.block import Block, Mark, Writer
from storage_core.memory.engine import Engine, Fence, Queue

# Beyond this many, a block's marks are merged, at the price of some needless waits.
_MOST_MARKS = 16

_lock = threading.RLock()


def run(
    engine: Engine,
    target: Span,
    source: Span | None,
    function: Callable[..., object],
    *arguments: object,
    wait: bool = False,
) -> bool:
    """Call `function(*arguments, stream)` in order with other work, and say if it took the job."""
    queue = engine.queue()
    follow(queue, target, write=True, replace=True)
    if source is not None:
        follow(queue, source, write=False)
    if queue is None:
        return engine.call(function, *arguments, None) is not NotImplemented
    outcome: Any = None
    try:
        try:
            outcome = engine.call(function, *arguments, queue.stream)
        finally:
            # A call that failed may have queued part of its work.
            fence = None if outcome is NotImplemented else mark(queue, target, source)
        if wait and fence is not None:
            fence.wait()
            engine.sweep()
    except BaseException:
        if wait:
            # A user's array may reach the host end, and no mark holds that back.
            queue.settle()
        raise
    return fence is not None


def follow(queue: Queue | None, span: Span, *, write: bool, replace: bool = False) -> None:
    """Hold `queue`, or with None the host, back until the conflicting work on `span` has ended.

    This raises if work that wrote those bytes failed, unless the caller will `replace` them all.
    """
    block = span.allocation.block
    if not (block.marks or block.writers) or not span.nbytes:
        return
    start, end = span.start, span.start + span.nbytes
    for writer in _other_writers(queue, span):
        mark(writer.queue, Span(span.allocation, writer.start, writer.end - writer.start), None)
    for earlier in block.marks:
        if not (earlier.start < end and start < earlier.end and (write or earlier.write)):
            continue
        fence = earlier.fence
        if not fence.is_known_done():
            _hold_back(queue, fence)
        elif fence.suspect and earlier.write and not replace:
            fence.confirm()

    def is_spent(old: Mark) -> bool:
        overwritten = replace and start <= old.start and old.end <= end
        return old.fence.ended and (overwritten or not (old.fence.suspect and old.write))

    with _lock:
        block.marks = tuple([old for old in block.marks if not is_spent(old)])


def mark(queue: Queue, written: Span | None, read: Span | None, *, keep: bool = True) -> Fence:
    """Note that the work so far on `queue` uses these spans, and with `keep` that it owns them."""
    engine, fence = queue.engine, Fence(queue.engine, queue)
    spans = [span for span in (written, read) if span is not None and span.nbytes]
    try:
        fence.event = engine.call(queue.stream.record)
    finally:
        # With no event, the fence waits for the whole stream.
        for span in spans:
            block = span.allocation.block
            _attach(block, Mark(span.start, span.start + span.nbytes, span is written, fence))
            if keep and block.foreign:
                fence.keep(block)
    for span in spans:
        for writer in _other_writers(queue, span):
            _hold_back(writer.queue, fence)
        if len(span.allocation.block.marks) > _MOST_MARKS:
            _merge(span.allocation.block)
    if len(engine.keepers) > _MOST_MARKS:
        engine.sweep()
    return fence


@contextmanager
def lending(queue: Queue | None, span: Span, *, write: bool) -> Iterator[None]:
    """Order whatever the user queues on `queue` during the block, our own calls in it included."""
    follow(queue, span, write=write)
    if queue is None or not span.nbytes:
        yield
        return
    writers = span.allocation.block.writers
    writer = Writer(span.start, span.start + span.nbytes, queue)
    if write:
        writers.append(writer)
    try:
        yield
    finally:
        if write:
            writers.remove(writer)
        mark(queue, *((span, None) if write else (None, span)))


def _hold_back(queue: Queue | None, fence: Fence) -> None:
    if queue is None or fence.engine.backend is not queue.engine.backend or not fence.event:
        fence.wait()
    elif fence.queue is not queue:
        queue.engine.call(queue.stream.wait, fence.event)


def _other_writers(queue: Queue | None, span: Span) -> list[Writer]:
    return [
        writer
        for writer in tuple(span.allocation.block.writers)
        if writer.queue is not queue
        and writer.start < span.start + span.nbytes
        and span.start < writer.end
    ]


def _attach(block: Block, new: Mark) -> None:
    with _lock:
        block.marks = (*[old for old in block.marks if not _covers(new, old)], new)


def _covers(new: Mark, old: Mark) -> bool:
    return (
        new.fence.queue is old.fence.queue
        and new.fence.ticket > old.fence.ticket
        and new.start <= old.start
        and old.end <= new.end
        and (new.write or not old.write)
    )


def _merge(block: Block) -> None:
    """Drop the marks that have ended, and leave one for each queue that spans all its others."""
    for old in block.marks:
        old.fence.done()
    with _lock:
        merged: dict[object, Mark] = {}
        for old in block.marks:
            if old.fence.ended and not old.fence.suspect:
                continue
            key = old.fence if old.fence.suspect else old.fence.queue
            other = merged.get(key, old)
            merged[key] = Mark(
                min(old.start, other.start),
                max(old.end, other.end),
                old.write or other.write,
                max(old.fence, other.fence, key=lambda fence: fence.ticket),
            )
        block.marks = tuple(merged.values())


@after_fork
def _reset() -> None:
    global _lock
    _lock = threading.RLock()
