"""Orders work on the same bytes across streams and the host.

Queued work is noted on each block that it touches. Later work first waits for the notes that
conflict with it, unless they are on its own stream, which runs in order anyway.
"""

from __future__ import annotations

from storage_core._base.locks import lock
from storage_core._device.streams import StreamEvent, StreamState
from storage_core._memory.block import Block, PendingAccess
from storage_core._memory.guards import GuardSet
from storage_core._memory.view import StridedView, ranges_overlap
from storage_core.errors import BackendError, OutOfMemoryError

# A block's notes are pruned once it has this many. Beyond the second number they are merged,
# at the price of some needless waits.
_FEW_NOTES = 16
_MOST_NOTES = 4096
# How many external blocks an event keeps alive before it is recorded, so that they can be let go.
_MOST_KEPT = 64


def wait_for(stream: StreamState | None, view: StridedView, write: bool, replace: bool) -> None:
    """Make `stream`, or with None the host, wait for the work that conflicts with using `view`.

    This raises if work that wrote those bytes failed, unless the caller will `replace` them all.
    """
    allocation = view.allocation
    if allocation.context.has_many_streams or allocation.context.default_stream is not stream:
        for scope in _open_native_scopes(stream, view):
            _note_kernels_of(scope, view)
    block = allocation.block
    if block.pending is None or not view.nbytes:
        return
    if stream is not None and block.stream is stream and not stream.failed_at:
        return
    low, high = view.low, view.high
    spent = []
    for access, event in (block.pending or {}).copy().items():
        start, end, wrote, _ = access
        if start < high and low < end and (write or wrote):
            if not event.is_known_done():
                if stream is None:
                    event.synchronize()
                else:
                    stream.wait(event)
            elif event.failed and wrote and not replace:
                event.confirm()
        is_overwritten = replace and low <= start and end <= high
        if event.is_known_done() and (is_overwritten or not (event.failed and wrote)):
            spent.append((access, event))
    if spent:
        with lock:
            _forget(block, spent)


def note(stream: StreamState, view: StridedView, write: bool, keep: bool) -> None:
    """Note that the work so far on `stream` uses `view` and, with `keep`, needs it alive."""
    if not view.nbytes:
        return
    block = view.allocation.block
    try:
        lock.acquire()
        event = stream.open_event
        if event is None:
            event = stream.current_event()
        pending = block.pending
        if pending is None:
            pending = block.pending = {}
            block.stream, block.prune_at = stream, _FEW_NOTES
        elif block.stream is not stream:
            block.stream = None
        pending[view.low, view.high, write, stream] = event
        kept = event.keep(block) if keep and block.external else 0
        if kept and block.lease is not None:
            event.keep(block.lease())
    finally:
        try:
            lock.release()
        except RuntimeError:  # Ctrl-C ended the wait for the lock.
            pass
    try:
        if len(pending) > block.prune_at:
            _prune(block)
        if kept > _MOST_KEPT or (kept and len(stream.owner.events_with_memory) > _FEW_NOTES):
            view.allocation.context.release_finished(False)
    except (BackendError, OutOfMemoryError):
        # Other work has failed, and its event now says so to whoever uses its result. The caller
        # must go on to note the rest of its views.
        pass


def hold_back_native_scopes(stream: StreamState, view: StridedView) -> None:
    """Make the kernels of an open `native` block wait for what we just queued on another stream."""
    for scope in _open_native_scopes(stream, view):
        assert scope.stream is not None
        scope.stream.wait(stream.current_event())


def is_being_written(view: StridedView, grace_seconds: float) -> bool:
    """Say whether queued work may still write to `view`. Only a new event gets `grace_seconds`."""
    if _open_native_scopes(None, view):
        return True
    for (start, end, wrote, _), event in (view.allocation.block.pending or {}).copy().items():
        seconds = grace_seconds if event.handle is None else 0
        if wrote and start < view.high and view.low < end and not event.finishes_within(seconds):
            return True
    return False


def _open_native_scopes(stream: StreamState | None, view: StridedView) -> list[GuardSet]:
    """List the open `native` blocks that may write to `view` on another stream."""
    found = []
    for holder in view.allocation.guards:
        if holder.stream is not None and holder.stream is not stream and holder.is_held:
            for written in holder.writes:
                if ranges_overlap(written, view):
                    found.append(holder)
                    break
    return found


def _note_kernels_of(scope: GuardSet, view: StridedView) -> None:
    """Note the kernels that an open `native` block has queued so far."""
    assert scope.stream is not None
    for written in scope.writes:
        if ranges_overlap(written, view):
            note(scope.stream, written, write=True, keep=True)


def _forget(block: Block, spent: list[tuple[PendingAccess, StreamEvent]]) -> None:
    """Drop these notes, unless they were renewed meanwhile. The caller holds the lock."""
    pending = block.pending or {}
    for access, event in spent:
        if pending.get(access) is event:
            del pending[access]
    remaining = {stream for _, _, _, stream in list(pending)}
    block.stream = remaining.pop() if len(remaining) == 1 else None
    if not pending:
        block.pending = None


def _prune(block: Block) -> None:
    """Forget the notes whose work has finished. This records no event."""
    spent, busy = [], set()
    for access, event in (block.pending or {}).copy().items():
        if event.is_known_done() or (
            event.handle is not None and event.stream not in busy and event.done()
        ):
            if not event.failed:
                spent.append((access, event))
        else:
            busy.add(event.stream)
    with lock:
        _forget(block, spent)
        if block.pending is not None and len(block.pending) > _MOST_NOTES:
            block.pending = _merged(block.pending)
        block.prune_at = min(2 * len(block.pending or ()) + _FEW_NOTES, _MOST_NOTES)


def _merged(pending: dict[PendingAccess, StreamEvent]) -> dict[PendingAccess, StreamEvent]:
    """Leave each stream one note that spans all its reads, and one for all its writes."""
    result = {}
    groups: dict[tuple[bool, StreamState], tuple[int, int, StreamEvent]] = {}
    for (start, end, write, stream), event in pending.copy().items():
        if event.failed:
            result[start, end, write, stream] = event
            continue
        low, high, latest = groups.get((write, stream), (start, end, event))
        latest = event if event.number > latest.number else latest
        groups[write, stream] = min(low, start), max(high, end), latest
    for (write, stream), (low, high, latest) in groups.items():
        result[low, high, write, stream] = latest
    return result
