"""Copies bytes by the first route that exists: same device, peer, direct, then staged."""

from __future__ import annotations

import ctypes
import enum

from storage_core.memory import ordering, staging
from storage_core.memory.allocation import Span, allocate
from storage_core.memory.place import SLOT_BYTES, Place


class Mode(enum.Flag):
    """How the host end of a copy is treated."""

    BLOCKING = 0
    NON_BLOCKING = enum.auto()
    STAGED = enum.auto()


def copy(target: Span, source: Span, mode: Mode = Mode.BLOCKING) -> None:
    to, origin = target.allocation.place, source.allocation.place
    if to is origin:
        _within_device(to, target, source)
    elif origin.is_host:
        _from_host(to, target, source, mode)
    elif to.is_host:
        _to_host(origin, target, source, mode)
    elif not _to_peer(to, target, source):
        _between_devices(target, source)


def upload(target: Span, source: Span, *, wait: bool) -> None:
    """Copy straight from memory that the host can address."""
    place, handle = target.allocation.place, target.allocation.block.handle
    ordering.run(
        place.engine, target, source, handle.write, target.start, source.memory(), wait=wait
    )
    place.uploaded += source.nbytes


def download(target: Span, source: Span, *, wait: bool) -> None:
    """Copy straight into memory that the host can address."""
    place, handle = source.allocation.place, source.allocation.block.handle
    ordering.run(
        place.engine, target, source, handle.read, source.start, target.memory(), wait=wait
    )
    place.downloaded += source.nbytes


def copy_disjoint(target: Span, source: Span) -> None:
    """Copy between ranges of one device that do not overlap."""
    to, start, nbytes = target
    function, origin = to.block.handle.copy_from, source.allocation.block.handle
    ordering.run(to.place.engine, target, source, function, start, origin, source.start, nbytes)


def _within_device(place: Place, target: Span, source: Span) -> None:
    distance = target.distance_from(source)
    if distance is None:
        copy_disjoint(target, source)
    elif distance and place.is_host:
        to, origin = (span.allocation.address() + span.start for span in (target, source))
        ordering.follow(None, target, write=True, replace=True)
        ordering.follow(None, source, write=False)
        ctypes.memmove(to, origin, source.nbytes)
    elif distance:
        chunk = min(source.nbytes, SLOT_BYTES)
        offsets = range(0, source.nbytes, chunk)
        with allocate(place, chunk) as scratch:
            # Start at the end that the target moves towards, so no byte is overwritten unread.
            for offset in reversed(offsets) if distance > 0 else offsets:
                part = source.part(offset, chunk)
                copy_disjoint(Span(scratch, 0, part.nbytes), part)
                copy_disjoint(target.part(offset, chunk), Span(scratch, 0, part.nbytes))


def _from_host(device: Place, target: Span, source: Span, mode: Mode) -> None:
    non_blocking = Mode.NON_BLOCKING in mode and device.engine.streams is not None
    if _is_pinned_for(device, source):
        if not non_blocking or not source.allocation.block.arrays:
            upload(target, source, wait=not non_blocking)
            _finish_if_exported(source)
            return
    elif not (non_blocking or _wants_staging(device, source, mode)):
        upload(target, source, wait=True)
        return
    for offset in range(0, source.nbytes, SLOT_BYTES):
        part = source.part(offset, SLOT_BYTES)
        is_last = offset + SLOT_BYTES >= source.nbytes
        with staging.slot(device, part.nbytes) as slot:
            copy_disjoint(slot, part)
            upload(target.part(offset, SLOT_BYTES), slot, wait=is_last and not non_blocking)


def _to_host(device: Place, target: Span, source: Span, mode: Mode) -> None:
    if _is_pinned_for(device, target):
        exported = bool(target.allocation.block.arrays)
        download(target, source, wait=exported or Mode.NON_BLOCKING not in mode)
        _finish_if_exported(target)
    elif not _wants_staging(device, target, mode):
        download(target, source, wait=True)
    else:
        # The device fills one half of the slot while the host empties the other.
        half = SLOT_BYTES // 2
        with staging.slot(device, source.nbytes) as slot:

            def buffer(offset: int) -> Span:
                return slot.part(offset % SLOT_BYTES, min(half, source.nbytes - offset))

            download(buffer(0), source.part(0, half), wait=False)
            for offset in range(0, source.nbytes, half):
                if offset + half < source.nbytes:
                    download(buffer(offset + half), source.part(offset + half, half), wait=False)
                copy_disjoint(target.part(offset, half), buffer(offset))


def _to_peer(to: Place, target: Span, source: Span) -> bool:
    origin = source.allocation
    if to.peer is None or to.engine.backend is not origin.place.engine.backend:
        return False
    ends = target.allocation.block.handle, target.start, origin.block.handle, source.start
    return ordering.run(to.engine, target, source, to.peer.copy_peer, *ends, source.nbytes)


def _between_devices(target: Span, source: Span) -> None:
    to, origin = target.allocation.place, source.allocation.place
    if origin.host_memory is not None:
        upload(target, source, wait=True)
    elif to.host_memory is not None:
        download(target, source, wait=True)
    else:
        stager = origin if to.pinned_pool is None else to
        for offset in range(0, source.nbytes, SLOT_BYTES):
            part = source.part(offset, SLOT_BYTES)
            with staging.slot(stager, part.nbytes) as slot:
                download(slot, part, wait=False)
                upload(target.part(offset, SLOT_BYTES), slot, wait=False)


def _is_pinned_for(device: Place, span: Span) -> bool:
    locker = span.allocation.block.pinned_for
    return locker is not None and locker.backend is device.engine.backend


def _wants_staging(device: Place, span: Span, mode: Mode) -> bool:
    if device.pinning is None:
        return False
    threshold = device.pinning.stage_from
    return Mode.STAGED in mode or (threshold is not None and span.nbytes >= threshold)


def _finish_if_exported(span: Span) -> None:
    """Wait for a copy on pinned memory that an array can reach.

    An export is registered before it follows the marks, and this looks after the copy has left its
    mark, so two threads cannot miss each other.
    """
    if span.allocation.block.arrays:
        ordering.follow(None, span, write=True)
