"""Files on this machine.

A file stays open from its header to its last byte, so one that is replaced meanwhile, as by a
save, is still read whole. One that is overwritten in place is caught by `require_unchanged`.
"""

from __future__ import annotations

import os
import stat
import threading
import time
from io import FileIO
from pathlib import Path
from typing import TypeAlias

from storage_core._base.maps import map_file
from storage_core._checkpoint.sources import direct
from storage_core._checkpoint.sources.base import Folder, Mapper, Source
from storage_core._checkpoint.text import quoted
from storage_core.errors import FileFormatError, InvalidArgumentError

PathLike: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]

# Files are stamped by a clock that ticks at least this often, in seconds.
_TICK = 0.016


def as_path(path: PathLike) -> Path:
    """Expand `~`, but follow no link: shards lie beside the link to an index, not its target."""
    text = os.fsdecode(path) if isinstance(path, str | bytes | os.PathLike) else ""
    if not text or "\0" in text:
        raise InvalidArgumentError(f"path must name a file, as a str or Path, not {quoted(path)}.")
    return Path(os.path.expanduser(text))


def locate(path: PathLike) -> tuple[Folder, str | None]:
    location = as_path(path)
    if location.is_dir():
        return LocalFolder(location), None
    return LocalFolder(location.parent), location.name


class LocalFolder(Folder):
    """Keeps its first files open, up to a quarter of the descriptors that the process may have."""

    is_local = True

    def __init__(self, path: Path) -> None:
        self._path = path
        limit = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1
        self._spare_descriptors = limit // 4 if limit > 0 else 1024

    def describe(self, name: str = "") -> str:
        return str(self._path / name)

    def names(self) -> list[str]:
        return os.listdir(self._path)

    def is_dead(self, name: str) -> bool:
        return not (self._path / name).exists()

    def open(self, name: str) -> Source:
        return self.open_path(self._path / name)

    def open_path(self, path: Path) -> Source:
        file = LocalFile(path)
        self._spare_descriptors -= 1
        return file if self._spare_descriptors >= 0 else _ReopenedFile(file)


class QuietFile(FileIO):
    """Closes with no warning when it is dropped."""

    def __del__(self) -> None:
        self.close()


class LocalFile(Source):
    """A regular file.

    Attributes:
        status: As it was when the file was opened.
    """

    def __init__(self, path: Path, file: FileIO | None = None) -> None:
        self.name, self.stem, self.path = str(path), path.stem, path.absolute()
        self._file = file or QuietFile(self.name, opener=_open_without_waiting)
        self._lock = threading.Lock()
        try:
            self.status = status = os.fstat(self._file.fileno())
            if not stat.S_ISREG(status.st_mode):
                raise FileFormatError("this is not a regular file. Save the data to one first.")
            self.size = status.st_size
            _wait_out_the_tick(status)
        except BaseException:
            self.close()
            raise

    def read_into(self, buffers: list[memoryview], position: int) -> None:
        end = position + sum(map(len, buffers))
        while count := self._read_some(buffers, position):
            position += count
            if position == end:
                return
            while count >= len(buffers[0]):
                count -= len(buffers.pop(0))
            buffers[0] = buffers[0][count:]
        raise self.changed("truncated")

    def read_runs(self, memory: memoryview, position: int, offsets: list[int]) -> None:
        if direct.choice.get() or not hasattr(os, "preadv"):
            return super().read_runs(memory, position, offsets)
        size, descriptor = len(memory) // len(offsets), self._file.fileno()
        for first, offset in zip(range(0, len(memory), size), offsets, strict=True):
            run = [memory[first : first + size]]
            if os.preadv(descriptor, run, position + offset) < size:
                self.read_into(run, position + offset)
        return None

    def _read_some(self, buffers: list[memoryview], position: int) -> int:
        if direct.choice.get() and (
            count := direct.read_into(self._file.fileno(), buffers, position)
        ):
            return count
        if hasattr(os, "preadv"):
            return os.preadv(self._file.fileno(), buffers, position)
        with self._lock:
            self._file.seek(position)
            return self._file.readinto(buffers[0])

    def mapping(self) -> tuple[Mapper, int]:
        return self._map, 0

    def _map(self, start: int, end: int) -> memoryview:
        self.require_unchanged()
        # torch ignores the read-only flag. Its writes go to copies of pages that only this map has.
        return map_file(self._file.fileno(), start, end - start, shared=False).toreadonly()

    def require_unchanged(self) -> None:
        if self._seems_written():
            time.sleep(_TICK)  # A rename that is under way shows its stamp before its effect.
            if self._seems_written():
                raise self.changed()

    def _seems_written(self) -> bool:
        before, now = self.status, os.fstat(self._file.fileno())
        if _content(now) != _content(before):
            return True
        # A writer can restore the time of modification, as `cp -p` does, but not that of the last
        # change. A new name, owner or mode moves that too, and does no harm.
        if now.st_ctime_ns == before.st_ctime_ns or _entry(now) != _entry(before):
            return False
        try:
            return os.path.samestat(now, self.path.stat())
        except OSError:
            return not now.st_nlink  # It never had a name that could change.

    def close(self) -> None:
        self._file.close()


class _ReopenedFile(Source):
    """A file that holds a descriptor only during each read. So it cannot be mapped."""

    request_bytes = 256 * 1024

    def __init__(self, file: LocalFile) -> None:
        file.close()
        self.name, self.stem, self.size = file.name, file.stem, file.size
        self._path, self._status = file.path, file.status

    def read_into(self, buffers: list[memoryview], position: int) -> None:
        file = LocalFile(self._path)
        try:
            file.status = self._status
            file.read_into(buffers, position)
            file.require_unchanged()
        finally:
            file.close()


def _open_without_waiting(path: str, flags: int) -> int:
    # Opening a named pipe would wait for a writer. Python's own `flags` include O_BINARY.
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0))


def _content(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _entry(status: os.stat_result) -> tuple[int, ...]:
    return status.st_nlink, status.st_mode, status.st_uid, status.st_gid


def _wait_out_the_tick(status: os.stat_result) -> None:
    """A second write within the tick of the last would leave the same stamps."""
    for stamp in (status.st_ctime, status.st_mtime):
        if 0 <= (age := time.time() - stamp) < _TICK:
            time.sleep(_TICK - age)
