"""The `with` blocks in which a user's own code touches a storage's memory."""

from __future__ import annotations

import numbers
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from storage_core import dtypes
from storage_core.dtypes import NDArray
from storage_core.errors import InvalidArgumentError
from storage_core.interop.exports import to_array
from storage_core.memory import ordering
from storage_core.memory.guards import Claim
from storage_core.memory.region import Region


@dataclass(frozen=True)
class NativeView:
    """A storage's window in the terms of its backend, valid inside its `with` block.

    Attributes:
        buffer: The whole allocation: a `cl.Buffer`, a CUDA address, or on cpu an array of bytes.
            An empty allocation on a device has None.
        byte_offset: Where the window starts in `buffer`.
        nbytes: The size of the window.
        stream: Where to queue work, or None on a device without streams.
    """

    buffer: Any
    byte_offset: int
    nbytes: int
    stream: Any


@contextmanager
def guarded_array(region: Region, write: bool, timeout: float | None) -> Iterator[NDArray]:
    region.require_host()
    with _claim(region, write, timeout):
        array = to_array(region._replace(readonly=not write))
        yield array


@contextmanager
def guarded_native(region: Region, write: bool, timeout: float | None) -> Iterator[NativeView]:
    region.require_values()
    span, allocation = region.extent(), region.allocation
    queue = allocation.place.engine.queue()
    with _claim(region, write, timeout):
        buffer: object
        if allocation.place.is_host:
            size = allocation.block.size
            buffer = to_array(
                Region(allocation, 0, dtypes.resolve("uint8"), (size,), (1,), not write)
            )
        else:
            buffer = allocation.block.handle.native
        with ordering.lending(queue, span, write=write):
            yield NativeView(buffer, span.start, span.nbytes, queue and queue.stream.native)


def _claim(region: Region, write: bool, timeout: float | None) -> Claim:
    if timeout is not None and not (isinstance(timeout, numbers.Real) and timeout >= 0):
        raise InvalidArgumentError(f"timeout must be None or 0 or more seconds, not {timeout!r}.")
    if not write:
        return Claim(None, region.extent(), timeout)
    region.require_writable()
    return Claim(region.extent(), None, timeout)
