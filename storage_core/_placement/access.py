"""Access: the one way to use memory. It takes guards and stream order for many views at once.

An operation of ours calls `begin`, then `submit` for each call to a backend, then `end`. Code that
touches the memory itself, such as a user's kernel, calls `begin_for_user` and `end`. Both follow
one pattern, which releases the guards wherever Ctrl-C lands, even inside the first `end`:

    access = Access(reads, writes)
    try:
        access.begin()
        ...
        access.end()
    except BaseException:
        access.end()
        raise
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from storage_core._base.fork import inherited_error
from storage_core._device.context import DeviceContext
from storage_core._device.streams import StreamState
from storage_core._memory.guards import GuardSet
from storage_core._memory.ordering import hold_back_native_scopes, note, wait_for
from storage_core._memory.view import StridedView

T = TypeVar("T")

# What `submit` does once the work is queued.
QUEUE = 0  # Nothing more.
FLUSH = 1  # Records an event, so that the work starts and others can wait for just that much.
WAIT = 2  # Waits until it has finished.


class Access(GuardSet):
    """One operation's use of the views that it reads and writes."""

    __slots__ = ()

    def begin(self, timeout: float | None = None, bring_back: bool = True) -> None:
        """Take the guards of all the views, and bring back those that were spilled.

        A view's block may be looked at only after this, since spilling replaces it.
        """
        self.acquire(timeout)
        for view in self.views:
            pinned_for = view.allocation.block.pinned_for
            if pinned_for is not None and pinned_for.inherited and view.nbytes:
                raise inherited_error(f"Memory pinned for {pinned_for.device}")
        for view in self.views if bring_back else ():
            residency = view.allocation.residency
            if residency is not None and view.nbytes:
                if residency.is_spilled:
                    view.allocation.context.spiller.bring_back_all(self, timeout)
                    break
                residency.use(view.allocation, view in self.writes)

    def begin_for_user(self, stream: StreamState | None, timeout: float | None = None) -> None:
        """Also order the views for any use until `end`, on `stream` or with None by the host."""
        self.is_users = True
        self.begin(timeout, bring_back=True)
        for view in self.reads:
            wait_for(stream, view, write=False, replace=False)
        for view in self.writes:
            wait_for(stream, view, write=True, replace=False)
        self.stream = stream

    def end(self) -> None:
        """Record one event after the queued work if other streams may need it, and release."""
        try:
            stream = self.stream
            if stream is not None:
                for view in self.reads:
                    note(stream, view, write=False, keep=True)
                for view in self.writes:
                    note(stream, view, write=True, keep=True)
                self.stream = None
                _record_after_kernels(self.views[0].allocation.context, stream, self.views)
            elif self.is_held:
                for view in self.views:
                    context = view.allocation.context
                    if context.has_many_streams and not context.inherited:
                        _record_open_event(context.current_stream())
        finally:
            self.release()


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
    handle = None if stream is None else stream.handle
    outcome = None
    try:
        try:
            try:
                outcome = function(*arguments, handle)
            except Exception as error:
                context.recover(function, error)
                outcome = context.call_once(function, *arguments, handle)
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


def while_reading(view: StridedView, function: Callable[..., T], *arguments: object) -> T:
    """Call `function` under one read guard, so that no thread writes between its steps."""
    access = Access((view,), ())
    try:
        # A copy to the host can read spilled bytes where they are.
        access.begin(None, bring_back=False)
        result = function(*arguments)
        access.end()
    except BaseException:
        access.end()
        raise
    return result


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


def _record_after_kernels(
    context: DeviceContext, stream: StreamState, views: tuple[StridedView, ...]
) -> None:
    """Let other streams follow the kernels of a `native` block that has just ended."""
    if context.has_many_streams:
        for view in views:
            hold_back_native_scopes(stream, view)
        _record_open_event(stream)


def _record_open_event(stream: StreamState | None) -> None:
    if stream is not None and stream.open_event is not None:
        stream.record()
