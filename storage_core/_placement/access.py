"""Access: the one way to use memory. It guards many views at once, and brings back spilled ones.

An operation of ours calls `begin`, then `transfers.submit` for each call to a backend, then `end`.
Code that touches the memory itself, such as a user's kernel, calls `begin_for_user` and `end`. Both
follow one pattern, which releases the guards wherever Ctrl-C lands, even inside the first `end`:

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
from contextlib import suppress
from typing import TypeVar

from storage_core._base.fork import inherited_error
from storage_core._device.context import DeviceContext
from storage_core._device.streams import StreamState
from storage_core._memory.guards import GuardSet, claim_to, current_task
from storage_core._memory.ordering import hold_back_native_scopes, note, wait_for
from storage_core._memory.view import StridedView
from storage_core._placement.returning import Fill, use
from storage_core._placement.spilling import is_spilled
from storage_core._placement.tiers import tiers
from storage_core.errors import BorrowError

T = TypeVar("T")


class Access(GuardSet):
    """One operation's use of the views that it reads and writes."""

    __slots__ = ()

    def begin(self, timeout: float | None = None, bring_back: bool = True) -> None:
        """Take the guards of all the views, and bring back those that were spilled.

        A view's block may be looked at only after this, since spilling replaces it.
        """
        self.acquire(timeout)
        is_tracked = False
        for view in self.views:
            block = view.allocation.block
            if block.pinned_for is not None and block.pinned_for.inherited and view.nbytes:
                raise inherited_error(f"Memory pinned for {block.pinned_for.device}")
            if block.lease is not None:
                self.leases += (block.require_lease(),)
            if view.allocation.residency is not None:
                is_tracked = True
        if is_tracked and bring_back:
            self.bring_back(self.reads, timeout)

    def bring_back(
        self, reads: tuple[StridedView, ...], timeout: float | None = None, fill: Fill | None = None
    ) -> bool:
        """Make these reads and all the writes resident, and note their use, as `use` does.

        Threads take turns at this, and give up their guards while they wait. Otherwise two could
        each hold part of what they need, and leave no room for the rest.
        """
        away = [view for view in reads + self.writes if view.nbytes and is_spilled(view.allocation)]
        if not away:
            return self._use(reads, None)
        turn = claim_to(tiers[away[0].allocation.context].turn)
        try:
            self._wait_for_turn(turn, timeout)
            is_filled = self._use(reads, fill)
            turn.release()
        except BaseException:
            turn.release()
            raise
        return is_filled

    def _wait_for_turn(self, turn: GuardSet, timeout: float | None) -> None:
        while not _try_to_acquire(turn, 0):
            self.release()
            can_be_had = _try_to_acquire(turn, timeout)
            if _try_to_acquire(self, 0):
                return
            turn.release()  # Its holder waits for no guard, which might be held for any time.
            self.acquire(timeout)
            if not can_be_had:
                return

    def _use(self, reads: tuple[StridedView, ...], fill: Fill | None) -> bool:
        is_filled = False
        for view in reads:
            if view.nbytes:
                use(view.allocation, False)
        for view in self.writes:
            if view.nbytes:
                is_filled = use(view.allocation, True, fill)
        return is_filled

    def begin_for_user(self, stream: StreamState | None, timeout: float | None = None) -> None:
        """Also order the views for any use until `end`, on `stream` or with None by the host."""
        self.is_users, self.task = True, current_task()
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
                _record_after_copies(self.views)
        finally:
            self.release()


def guarded(access: Access, function: Callable[..., T], *arguments: object, bring_back: bool) -> T:
    """Call `function` inside `access`, so that no other thread comes between its steps."""
    try:
        access.begin(None, bring_back)
        result = function(*arguments)
        access.end()
    except BaseException:
        access.end()
        raise
    return result


def while_reading(view: StridedView, function: Callable[..., T], *arguments: object) -> T:
    """Call `function` under one read guard. A copy can read spilled bytes where they are."""
    return guarded(Access((view,), ()), function, *arguments, bring_back=False)


def _try_to_acquire(guards: GuardSet, timeout: float | None) -> bool:
    with suppress(BorrowError):
        guards.acquire(timeout)
    return guards.is_held


def _record_after_kernels(
    context: DeviceContext, stream: StreamState, views: tuple[StridedView, ...]
) -> None:
    """Let other streams follow the kernels of a `native` block that has just ended."""
    if context.has_many_streams:
        for view in views:
            hold_back_native_scopes(stream, view)
        _record_open_event(stream)


def _record_after_copies(views: tuple[StridedView, ...]) -> None:
    for view in views:
        context = view.allocation.context
        if context.has_many_streams and not context.inherited:
            _record_open_event(context.current_stream())


def _record_open_event(stream: StreamState | None) -> None:
    if stream is not None and stream.open_event is not None:
        stream.record()
