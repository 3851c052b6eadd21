"""What a trace notes. No record keeps memory alive, and none takes a lock."""

from __future__ import annotations

import inspect
import os
import time
import weakref
from typing import NamedTuple

from storage_core._memory.allocation import Allocation

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_PLUMBING = ("contextlib", "copy", "threading")
# An allocation that comes back from a spill still belongs to the line that made it.
_first_sites: weakref.WeakKeyDictionary[Allocation, Site] = weakref.WeakKeyDictionary()


class Site(NamedTuple):
    """A line of the user's program."""

    filename: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.filename}:{self.line} in {self.function}" if self.line else self.filename


class Lifetime:
    """One allocation, from `began` to `ended` on the `perf_counter` clock."""

    __slots__ = ("_reference", "_trips", "began", "ended", "memory", "nbytes", "site")

    def __init__(self, allocation: Allocation) -> None:
        pinned_for = allocation.block.pinned_for
        self.memory = (
            f"pinned for {pinned_for.device}" if pinned_for else str(allocation.context.device)
        )
        self.nbytes = allocation.block.counted()
        self._trips = allocation.spills()
        self.site = _first_sites.setdefault(allocation, calling_site())
        self.began = time.perf_counter()
        self.ended: float | None = None
        self._reference: weakref.ref[Allocation] | None = weakref.ref(allocation, self._end)

    def allocation(self) -> Allocation | None:
        """Return the allocation if it still has its block."""
        reference = self._reference
        allocation = None if reference is None else reference()
        if allocation is not None and (
            not allocation.block.size or self._trips != allocation.spills()
        ):
            # It was spilled, or a failed call has released it and only its exception keeps it.
            self._end(reference)
            return None
        return allocation

    def _end(self, reference: object) -> None:
        self.ended, self._reference = time.perf_counter(), None


class Transfer(NamedTuple):
    """One copy, for as long as it kept its thread."""

    source: str
    target: str
    nbytes: int
    began: float
    ended: float
    thread: int
    site: Site


def calling_site() -> Site:
    frame = inspect.currentframe()
    while frame is not None:
        code = frame.f_code
        is_ours = code.co_filename.startswith(_PACKAGE)
        if not is_ours and frame.f_globals.get("__name__") not in _PLUMBING:
            return Site(code.co_filename, frame.f_lineno, code.co_name)
        frame = frame.f_back
    return Site("a thread of storage_core", 0, "")
