"""Where spilled bytes are kept, and `back_up`, which puts them there."""

from __future__ import annotations

import time
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from storage_core._copy import routes, staging, streaming, transfers
from storage_core._copy.filling import repeat
from storage_core._copy.operations import copy, copy_resident
from storage_core._memory.allocation import Allocation, Backing
from storage_core._memory.ordering import wait_for
from storage_core._memory.view import BYTE, StridedView, flat_view, whole_of
from storage_core._placement.allocating import allocate_scratch
from storage_core._placement.devices import host_context
from storage_core._placement.spilling import is_spilled, make_spillable, track
from storage_core._placement.tiers import Share, tiers
from storage_core.errors import OutOfMemoryError

if TYPE_CHECKING:
    from storage_core._copy.spill_files import Disk

disk: Disk | None = None
"""Where the host spills to, if it does."""


class Zeros:
    host_copy, is_slow = None, False

    def read_into(self, target: Allocation, start: int, offset: int, nbytes: int) -> None:
        repeat(flat_view(target, start, nbytes, BYTE, False), b"\0")


class Predicted(Zeros):
    """Where meta's bytes would be."""

    def read_into(self, target: Allocation, start: int, offset: int, nbytes: int) -> None:
        transfers.count(target.context, nbytes, 0)


@dataclass(frozen=True, slots=True)
class HostCopy:
    """An allocation like any other, which may go on to the disk. It is read where it is."""

    host_copy: Allocation

    @property
    def is_slow(self) -> bool:
        return is_spilled(self.host_copy)

    def read_into(self, target: Allocation, start: int, offset: int, nbytes: int) -> None:
        source = flat_view(self.host_copy, offset, nbytes, BYTE, True)
        copy(flat_view(target, start, nbytes, BYTE, False), source, routes.OWN_BUFFER)


class OnDisk:
    host_copy, is_slow = None, True

    def __init__(self, allocation: Allocation, disk: Disk) -> None:
        whole, residency, began = whole_of(allocation), track(allocation), time.perf_counter()
        self._extent = disk.allocate(whole.nbytes)
        streaming.send(whole, self._extent.append)
        self._share = Share(
            tiers[residency.copy_of or allocation.context].on_disk, residency.counted
        )
        transfers.report(allocation.context.device, "disk", whole.nbytes, began)

    def read_into(self, target: Allocation, start: int, offset: int, nbytes: int) -> None:
        view, began = flat_view(target, start, nbytes, BYTE, False), time.perf_counter()
        in_place = streaming.can_receive_in_place(view, is_new=not target.guards)
        streaming.receive(
            view, lambda memory, at: self._extent.read(memory, offset + at), in_place=in_place
        )
        transfers.report("disk", target.context.device, nbytes, began)


def back_up(allocations: list[Allocation], by_hand: bool = False) -> list[Backing]:
    """Copy allocations to the tier below. All downloads are queued before any is waited for."""
    backings: list[Backing] = []
    try:
        for allocation in allocations:
            backings.append(_back_up(allocation, by_hand))
        for host_copy in reversed(_host_copies(backings)):
            wait_for(None, whole_of(host_copy), write=False, replace=False)
    except BaseException:
        for host_copy in _host_copies(backings):
            host_copy.release()
        raise
    return backings


def _host_copies(backings: list[Backing]) -> list[Allocation]:
    return [copy for backing in backings if (copy := backing.host_copy) is not None]


def _back_up(allocation: Allocation, by_hand: bool) -> Backing:
    context, whole, below = allocation.context, whole_of(allocation), disk
    if track(allocation).is_blank:
        return Zeros()
    if context.is_meta:
        transfers.count(context, 0, whole.nbytes)
        return Predicted()
    if allocation.block.exported and not context.is_host:
        context.synchronize()  # Another library's kernels may outlive its array.
    if below is None:
        if not by_hand:  # A limit that filled the host would leave no way to load or save.
            staging.require_room(whole.nbytes)
        return _download(whole)
    # What would take most of the host's room passes it by.
    if not context.is_host and whole.nbytes <= tiers[host_context()].limit // 2:
        with suppress(OutOfMemoryError):
            return _download(whole)
    return OnDisk(allocation, below)


def _download(whole: StridedView) -> HostCopy:
    context = whole.allocation.context
    try:
        host = allocate_scratch(host_context(), whole.nbytes, context)
    except OutOfMemoryError as error:
        if context.pinning is None or error.__cause__ is None:  # Without a cause, it is our limit.
            raise
        host = allocate_scratch(host_context(), whole.nbytes)
    try:
        copy_resident(whole_of(host), whole, routes.OWN_BUFFER)
    except BaseException:
        host.release()
        raise
    track(host).copy_of = context
    make_spillable(host)
    return HostCopy(host)
