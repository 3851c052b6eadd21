"""Hands work to a backend in stream order, and accounts for the bytes that it moves.

The statistics count what crosses the link to a device, and a trace sees each whole copy.
"""

from __future__ import annotations

from collections.abc import Callable

from storage_core._base.locks import lock
from storage_core._device.context import DeviceContext
from storage_core._device.streams import StreamState
from storage_core._memory.ordering import hold_back_native_scopes, note, wait_for
from storage_core._memory.view import StridedView

watchers: list[Callable[[str, str, int, float], None]] = []
"""Called after each copy with its source, its target, its bytes and its `perf_counter` start."""

# What `submit` does once the work is queued.
QUEUE = 0  # Nothing more.
FLUSH = 1  # Records an event, so that the work starts and others can wait for just that much.
WAIT = 2  # Waits until it has finished.


def submit(
    context: DeviceContext,
    target: StridedView,
    source: StridedView | None,
    function: Callable[..., object],
    arguments: tuple[object, ...],
    then: int = QUEUE,
    is_partial: bool = False,
) -> bool:
    """Call the backend's `function(*arguments, stream)`, in order with other work on the views.

    Returns False if it declined. The caller holds the guards. `is_partial` says that only some
    of the target's elements are written.
    """
    stream = context.current_stream()
    if stream is not None or target.allocation.block.pending is not None:
        wait_for(stream, target, write=True, replace=target.is_contiguous and not is_partial)
    if source is not None and (stream is not None or source.allocation.block.pending is not None):
        wait_for(stream, source, write=False, replace=False)
    arguments += (None,) if stream is None else (stream.handle,)
    outcome = None
    try:
        try:
            try:
                outcome = function(*arguments)
            except Exception as error:
                context.recover(function, error)
                outcome = context.call_once(function, *arguments)
        finally:
            # Even a call that failed may have queued part of its work.
            if stream is not None and outcome is not NotImplemented:
                _note_step(context, stream, target, source)
        if stream is not None and then != QUEUE and outcome is not NotImplemented:
            _finish_step(context, stream, then)
    except BaseException:
        if stream is not None and then == WAIT:
            # The host end may be a user's array, whose reads no note can hold back.
            stream.drain()
        raise
    return outcome is not NotImplemented


def upload(target: StridedView, source: StridedView, *, wait: bool, flush: bool = True) -> None:
    """Copy straight from memory that the host can address."""
    context, write = target.allocation.context, target.allocation.block.handle.write
    then = WAIT if wait else FLUSH if flush else QUEUE
    submit(context, target, source, write, (target.start, source.memory()), then)
    count(context, source.nbytes, 0)


def download(target: StridedView, source: StridedView, *, wait: bool, flush: bool = True) -> None:
    """Copy straight into memory that the host can address."""
    context, read = source.allocation.context, source.allocation.block.handle.read
    then = WAIT if wait else FLUSH if flush else QUEUE
    submit(context, target, source, read, (source.start, target.memory()), then)
    count(context, 0, source.nbytes)


def copy_disjoint(target: StridedView, source: StridedView) -> None:
    """Copy between ranges of one device that do not overlap."""
    allocation = target.allocation
    arguments = target.start, source.allocation.block.handle, source.start, target.nbytes
    submit(allocation.context, target, source, allocation.block.handle.copy_from, arguments)


def prepare_for_host(
    target: StridedView, source: StridedView | None, *, is_partial: bool = False
) -> None:
    """Wait until the host itself may write `target` and read `source`."""
    wait_for(None, target, write=True, replace=target.is_contiguous and not is_partial)
    if source is not None:
        wait_for(None, source, write=False, replace=False)


def count(context: DeviceContext, uploaded: int, downloaded: int) -> None:
    with lock:
        context.uploaded += uploaded
        context.downloaded += downloaded


def report(source: object, target: object, nbytes: int, began: float) -> None:
    """Tell the traces of a copy between two devices, or other places that have a name."""
    for watcher in tuple(watchers) if nbytes else ():
        watcher(str(source), str(target), nbytes, began)


def _note_step(
    context: DeviceContext, stream: StreamState, target: StridedView, source: StridedView | None
) -> None:
    note(stream, target, write=True, keep=True)
    if source is not None:
        note(stream, source, write=False, keep=True)
        if context.has_many_streams or source.allocation.context is not context:
            hold_back_native_scopes(stream, source)
    if context.has_many_streams or target.allocation.context is not context:
        hold_back_native_scopes(stream, target)


def _finish_step(context: DeviceContext, stream: StreamState, then: int) -> None:
    # With one stream, waiting for all of it is the same as waiting for an event, and cheaper.
    event = stream.record() if then == FLUSH or context.has_many_streams else stream.close_event()
    if then == WAIT:
        event.synchronize()
        if context.events_with_memory:
            context.release_finished(False)
