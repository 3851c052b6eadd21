"""Where spilled bytes are kept, and `back_up`, which puts them there."""

from __future__ import annotations

from dataclasses import dataclass

from storage_core._copy import routes
from storage_core._copy.filling import repeat
from storage_core._copy.operations import copy, copy_resident
from storage_core._memory.allocation import Allocation, Backing
from storage_core._memory.ordering import wait_for
from storage_core._memory.view import BYTE, StridedView, flat_view, whole_of
from storage_core._placement.allocating import allocate_scratch
from storage_core._placement.devices import host_context
from storage_core._placement.spilling import track
from storage_core.errors import OutOfMemoryError


class Zeros:
    host_copy = None

    def read_into(self, target: Allocation, start: int, offset: int, nbytes: int) -> None:
        repeat(flat_view(target, start, nbytes, BYTE, False), b"\0")


@dataclass(frozen=True, slots=True)
class HostCopy:
    host_copy: Allocation

    def read_into(self, target: Allocation, start: int, offset: int, nbytes: int) -> None:
        source = flat_view(self.host_copy, offset, nbytes, BYTE, True)
        copy(flat_view(target, start, nbytes, BYTE, False), source, routes.OWN_BUFFER)


def back_up(allocations: list[Allocation]) -> list[Backing]:
    """Copy allocations to the host. The downloads are all queued before any is waited for."""
    backings: list[Backing] = []
    try:
        for allocation in allocations:
            if track(allocation).is_blank:
                backings.append(Zeros())
                continue
            whole = whole_of(allocation)
            backings.append(HostCopy(host := _host_memory_for(whole)))
            if allocation.block.exported:
                allocation.context.synchronize()  # Another library's kernels may outlive its array.
            copy_resident(whole_of(host), whole, routes.OWN_BUFFER)
        for backing in reversed(backings):
            if backing.host_copy is not None:
                wait_for(None, whole_of(backing.host_copy), write=False, replace=False)
    except BaseException:
        for backing in backings:
            if backing.host_copy is not None:
                backing.host_copy.release()
        raise
    return backings


def _host_memory_for(view: StridedView) -> Allocation:
    context = view.allocation.context
    try:
        return allocate_scratch(host_context(), view.nbytes, context)
    except OutOfMemoryError:
        if context.pinning is None:
            raise
    return allocate_scratch(host_context(), view.nbytes)
