"""Copies packed bytes by the first route that exists: same device, peer, direct, then staged."""

from __future__ import annotations

import ctypes

from storage_core._copy import staging
from storage_core._copy.staging import CHUNK_BYTES
from storage_core._copy.transfers import (
    FLUSH,
    copy_disjoint,
    download,
    prepare_for_host,
    submit,
    upload,
)
from storage_core._device.context import DeviceContext
from storage_core._memory.ordering import wait_for
from storage_core._memory.view import StridedView

# Flags that say how the host end of a copy is treated. With none, the copy is complete on return.
NON_BLOCKING = 1  # It may still be running on return, where that is safe.
STAGED = 2  # It passes through pinned memory.
OWN_BUFFER = 4  # It is memory of our own, so the copy is only queued, and its holder does the rest.


def copy_bytes(target: StridedView, source: StridedView, flags: int = 0) -> None:
    to, origin = target.allocation.context, source.allocation.context
    if to is origin:
        _within_device(to, target, source)
    elif origin.is_host:
        _from_host(to, target, source, flags)
    elif to.is_host:
        _to_host(origin, target, source, flags)
    elif not _to_peer(to, target, source):
        _between_devices(target, source)


def can_leave_running(device: DeviceContext, target: StridedView, flags: int) -> bool:
    """Say whether a download into `target` may still be running when the call returns."""
    return bool(flags & NON_BLOCKING) and _is_pinned_for(device, target) and not _has_array(target)


def _within_device(context: DeviceContext, target: StridedView, source: StridedView) -> None:
    distance = target.distance_from(source)
    if distance is None:
        copy_disjoint(target, source)
    elif distance and context.is_host:
        prepare_for_host(target, source)
        to, origin = (view.allocation.address() + view.start for view in (target, source))
        ctypes.memmove(to, origin, source.nbytes)
    elif distance:
        chunk = min(source.nbytes, CHUNK_BYTES)
        offsets = range(0, source.nbytes, chunk)
        with staging.scratch(context, chunk) as scratch:
            # Start at the end that the target moves towards, so no byte is overwritten unread.
            for offset in reversed(offsets) if distance > 0 else offsets:
                part = source.part(offset, chunk)
                copy_disjoint(scratch.part(0, part.nbytes), part)
                copy_disjoint(target.part(offset, chunk), scratch.part(0, part.nbytes))


def _from_host(device: DeviceContext, target: StridedView, source: StridedView, flags: int) -> None:
    non_blocking = bool(flags & NON_BLOCKING) and device.streams is not None
    if flags & OWN_BUFFER:
        upload(target, source, wait=False, flush=False)  # The buffer gets one event for them all.
    elif _is_pinned_for(device, source):
        if non_blocking and _has_array(source):
            _staged_upload(device, target, source, non_blocking)
        else:
            upload(target, source, wait=not non_blocking)
            finish_if_exported(source)
    elif non_blocking or _wants_staging(device, source, flags):
        _staged_upload(device, target, source, non_blocking)
    else:
        upload(target, source, wait=True)


def _staged_upload(
    device: DeviceContext, target: StridedView, source: StridedView, non_blocking: bool
) -> None:
    chunk = staging.chunk_bytes()
    for offset in range(0, source.nbytes, chunk):
        part = source.part(offset, chunk)
        is_last = offset + chunk >= source.nbytes
        with staging.host_buffer(device, part.nbytes) as buffer:
            copy_disjoint(buffer, part)
            upload(target.part(offset, chunk), buffer, wait=is_last and not non_blocking)


def _to_host(device: DeviceContext, target: StridedView, source: StridedView, flags: int) -> None:
    if flags & OWN_BUFFER:
        download(target, source, wait=False, flush=False)
    elif _is_pinned_for(device, target):
        download(target, source, wait=not can_leave_running(device, target, flags))
        finish_if_exported(target)
    elif _wants_staging(device, target, flags):
        _staged_download(device, target, source)
    else:
        download(target, source, wait=True)


def _staged_download(device: DeviceContext, target: StridedView, source: StridedView) -> None:
    """The device fills one half of a staging buffer while the host empties the other."""
    half = staging.chunk_bytes() // 2
    with staging.host_buffer(device, min(source.nbytes, 2 * half)) as buffer:

        def half_for(offset: int) -> StridedView:
            return buffer.part(offset % (2 * half), min(half, source.nbytes - offset))

        download(half_for(0), source.part(0, half), wait=False)
        for offset in range(0, source.nbytes, half):
            if offset + half < source.nbytes:
                download(half_for(offset + half), source.part(offset + half, half), wait=False)
            copy_disjoint(target.part(offset, half), half_for(offset))


def _to_peer(to: DeviceContext, target: StridedView, source: StridedView) -> bool:
    origin = source.allocation
    if to.peer is None or to.backend is not origin.context.backend:
        return False
    ends = target.allocation.block.handle, target.start, origin.block.handle, source.start
    return submit(to, target, source, to.peer.copy_peer, (*ends, source.nbytes), FLUSH)


def _between_devices(target: StridedView, source: StridedView) -> None:
    to, origin = target.allocation.context, source.allocation.context
    if origin.host_memory is not None:
        upload(target, source, wait=True)
    elif to.host_memory is not None:
        download(target, source, wait=True)
    else:
        stager = origin if to.pinning is None else to
        chunk = staging.chunk_bytes()
        for offset in range(0, source.nbytes, chunk):
            part = source.part(offset, chunk)
            with staging.host_buffer(stager, part.nbytes) as buffer:
                download(buffer, part, wait=False)
                upload(target.part(offset, chunk), buffer, wait=False)


def _is_pinned_for(device: DeviceContext, view: StridedView) -> bool:
    pinned_for = view.allocation.block.pinned_for
    return pinned_for is not None and pinned_for.backend is device.backend


def _wants_staging(device: DeviceContext, view: StridedView, flags: int) -> bool:
    if device.pinning is None:
        return False
    threshold = device.pinning.stage_from
    return bool(flags & STAGED) or (threshold is not None and view.nbytes >= threshold)


def _has_array(view: StridedView) -> bool:
    """Say whether a user's array can reach these pinned bytes, unseen by guards and streams."""
    arrays = view.allocation.block.arrays
    return arrays is not None and arrays.overlap(view.low, view.high)


def finish_if_exported(view: StridedView) -> None:
    """Wait for a copy on pinned memory if another thread made an array of it as the copy started.

    An array is registered before it waits for the notes, and this looks after the copy has left
    its note, so the two threads cannot miss each other.
    """
    if _has_array(view):
        wait_for(None, view, write=True, replace=False)
