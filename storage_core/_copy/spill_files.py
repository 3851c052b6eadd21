"""The disk below the host: ranges of a file that has no name, so nothing outlives the process.

A range is written once. When it is dropped its space goes back to the system, and its place is
reused. That waits for as long as a forked child lives that may still read it.
"""

from __future__ import annotations

import ctypes
import math
import os
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from storage_core._base.locks import lock
from storage_core._base.sizes import format_bytes
from storage_core.errors import BackendError, InvalidArgumentError, OutOfMemoryError

_PAGE = 4096
_PUNCH_HOLE = 3  # FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE


class _Range(NamedTuple):
    start: int
    size: int
    forks: int  # How often the process had forked when it was taken.


@dataclass
class _Child:
    """A forked process. Its end of the pipe closes once it and all its own children are gone."""

    pipe: int | None
    forks: float = math.inf


_files: weakref.WeakValueDictionary[tuple[Path, int], _File] = weakref.WeakValueDictionary()
_children: list[_Child] = []
_forks = 0
_forking = threading.local()


class _File:
    """It is closed with its last range."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.process = folder, os.getpid()
        self._file = tempfile.TemporaryFile(buffering=0, dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close).atexit = False
        self._position_lock = threading.RLock()
        self._end = 0
        self._free: dict[int, list[int]] = {}  # The starts of free ranges, by size.
        self._dropped: list[_Range] = []
        _files[folder, self.process] = self

    def take(self, nbytes: int) -> _Range:
        size = nbytes + -nbytes % _PAGE
        self.drop()
        with lock:
            if starts := self._free.get(size):
                return _Range(starts.pop(), size, _forks)
            start, self._end = self._end, self._end + size
        return _Range(start, size, _forks)

    def drop(self, *ranges: _Range) -> None:
        """Give these ranges back, and those that were kept for children that have since ended."""
        if self.process != os.getpid():
            return
        with lock:
            if _forget_ended_children():
                ranges, self._dropped = (*ranges, *self._dropped), []
            newest_child = max([child.forks for child in _children], default=0)
            self._dropped += filter(lambda one: one.forks < newest_child, ranges)
        for start, size, _ in filter(lambda one: one.forks >= newest_child, ranges):
            if sys.platform == "linux":
                where = ctypes.c_int64(start), ctypes.c_int64(size)
                _libc.fallocate(self._file.fileno(), _PUNCH_HOLE, *where)
            self._free.setdefault(size, []).append(start)

    def move(self, memory: memoryview, position: int, *, write: bool) -> None:
        while memory:
            if hasattr(os, "preadv"):
                count = (os.pwritev if write else os.preadv)(
                    self._file.fileno(), [memory], position
                )
            else:
                with self._position_lock:
                    self._file.seek(position)
                    count = self._file.write(memory) if write else self._file.readinto(memory)
            if not count:
                raise OSError("the file has been cut short")
            memory, position = memory[count:], position + count


class Extent:
    """A range of a spill file, which is filled from front to back."""

    def __init__(self, file: _File, nbytes: int) -> None:
        self._file, self._range, self._written = file, file.take(nbytes), 0

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if hasattr(self, "_range") and not is_finalizing():
            self._file.drop(self._range)

    def append(self, memory: memoryview) -> None:
        try:
            self._file.move(memory, self._range.start + self._written, write=True)
        except OSError as error:
            raise _no_room(self._file.folder, self._range.size, error) from error
        self._written += len(memory)

    def read(self, memory: memoryview, offset: int) -> None:
        try:
            self._file.move(memory, self._range.start + offset, write=False)
        except OSError as error:
            raise BackendError(
                f"The spill file in {self._file.folder} cannot be read: {error}."
            ) from error


class Disk:
    """A folder to spill to. None stands for the temporary one, or /var/tmp if that is in memory."""

    def __init__(self, folder: str | os.PathLike[str] | None) -> None:
        try:
            self.folder = (
                Path(_default_folder() if folder is None else folder).expanduser().absolute()
            )
            tempfile.TemporaryFile(dir=self.folder).close()
        except (OSError, TypeError, ValueError) as error:
            raise InvalidArgumentError(
                f"spill_dir must be a folder that can be written, and {folder!r} is not: {error}."
            ) from error

    def allocate(self, nbytes: int) -> Extent:
        try:
            return Extent(_files.get((self.folder, os.getpid())) or _File(self.folder), nbytes)
        except OSError as error:
            raise _no_room(self.folder, nbytes, error) from error


def _no_room(folder: Path, nbytes: int, error: OSError) -> OutOfMemoryError:
    return OutOfMemoryError(
        f"Cannot spill {format_bytes(nbytes)} to the disk at {folder}: {error.strerror or error}. "
        "Free some space there, or give set_limit() another spill_dir."
    )


def _default_folder() -> str:
    kinds = {}
    with suppress(OSError), open("/proc/mounts", encoding="utf-8", errors="replace") as mounts:
        kinds = {Path(fields[1]): fields[2] for fields in map(str.split, mounts)}
    for folder in (tempfile.gettempdir(), "/var/tmp", os.path.expanduser("~")):
        path = Path(folder).resolve()
        kind = next((kinds[mount] for mount in (path, *path.parents) if mount in kinds), None)
        if kind not in ("tmpfs", "ramfs") and os.access(folder, os.W_OK):
            return folder
    raise OSError("the usual folders are in memory, or cannot be written")


def _forget_ended_children() -> bool:
    before = len(_children)
    for child in _children.copy():
        with suppress(BlockingIOError):
            if child.pipe is not None and not os.read(child.pipe, 1):
                _children.remove(child)
                os.close(child.pipe)
    return len(_children) < before


def _before_fork() -> None:
    _forking.child = child = _Child(None)  # With no pipe to be had, it counts as living for ever.
    with lock:
        _forget_ended_children()
        _children.append(child)
    with suppress(OSError):
        pipe, _forking.end = os.pipe()
        os.set_blocking(pipe, False)
        child.pipe = pipe


def _after_fork_in_parent() -> None:
    global _forks
    if (child := vars(_forking).pop("child", None)) is not None:
        with lock:
            child.forks = _forks = _forks + 1
        if child.pipe is not None:
            os.close(_forking.end)


if sys.platform == "linux":
    _libc = ctypes.CDLL(None)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_children.clear
    )
