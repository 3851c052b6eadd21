"""A seekable binary file of the caller's. All of it is the checkpoint, wherever it stands."""

from __future__ import annotations

import io
import os
import stat
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from storage_core._checkpoint.sources.base import (
    Folder,
    Source,
    as_os_error,
    inherited,
    without_secrets,
)
from storage_core._checkpoint.sources.local import LocalFile
from storage_core._checkpoint.text import quoted
from storage_core.errors import FileFormatError, InvalidArgumentError

_PLAIN = (io.BytesIO, io.BufferedReader, io.BufferedRandom, io.FileIO)


def locate(file: Any) -> tuple[Folder, str]:
    try:
        file.seek(file.tell())
        is_usable = isinstance(file.read(0), bytes)
    except (AttributeError, OSError, TypeError, ValueError):
        is_usable = False
    if not is_usable:
        raise InvalidArgumentError(
            f"path must be a file that is open for reading, binary and seekable, and this "
            f"{type(file).__name__} is not. Open it with 'rb', or copy it to an io.BytesIO."
        )
    return _Alone(file), ""


def _unwrapped(file: Any) -> Any:
    if type(file) is tempfile.SpooledTemporaryFile:
        file = file._file
    return file.file if type(file) is tempfile._TemporaryFileWrapper else file


class _OnDisk(LocalFile):
    """Reads at offsets, since forked processes share the position of a descriptor."""

    def read_into(self, buffers: list[memoryview], position: int) -> None:
        with as_os_error(self.name, keeps_cause=True):
            super().read_into(buffers, position)

    def require_unchanged(self) -> None:
        with as_os_error(self.name, keeps_cause=True):
            super().require_unchanged()


class FileObject(Source):
    """It stays open, though not at the position that it had."""

    def __init__(self, file: Any, name: str) -> None:
        self._file, self.name = file, name
        self._locks = {os.getpid(): threading.Lock()}
        # Any other kind may decompress or download, be slow to seek, or belong to one thread.
        self._is_plain = isinstance(file, _PLAIN)
        if not self._is_plain:
            self.threads = 1
        self._version = self._current_version()
        self.size = self._version[0]

    @contextmanager
    def _turn(self) -> Iterator[None]:
        process = os.getpid()
        # Whatever else it reads from, a descriptor or a connection, the parent reads from too.
        if process not in self._locks and not isinstance(self._file, io.BytesIO):
            raise inherited(self.name)
        lock = self._locks.setdefault(process, threading.Lock())
        with lock, as_os_error(self.name, keeps_cause=True):
            yield

    def read_into(self, buffers: list[memoryview], position: int) -> None:
        with self._turn():
            self._file.seek(position)
            for buffer in buffers:
                while buffer:
                    buffer = buffer[self._read_some(buffer) :]

    def _read_some(self, buffer: memoryview) -> int:
        if self._is_plain:
            count = self._file.readinto(buffer)
        else:
            data = self._file.read(len(buffer))
            count = len(data)
            buffer[:count] = data
        if not count:
            raise self.changed("truncated")
        return int(count)

    def require_unchanged(self) -> None:
        if self._current_version() != self._version:
            raise self.changed()

    def _current_version(self) -> tuple[int, int | None]:
        with self._turn():
            self._file.seek(0, os.SEEK_END)
            size = self._file.tell()
            raw = getattr(self._file, "raw", self._file)
            is_on_disk = isinstance(raw, io.FileIO)
            return size, os.fstat(raw.fileno()).st_mtime_ns if is_on_disk else None


class _Alone(Folder):
    """The folder of a file object, which holds nothing else."""

    def __init__(self, file: Any) -> None:
        name = getattr(file, "name", None)
        self._file, self._path = _unwrapped(file), name if isinstance(name, str) else ""
        self._name = self._path or f"<{type(file).__name__}>"

    def describe(self, name: str = "") -> str:
        return without_secrets(self._name) if "://" in self._name else self._name

    def names(self) -> list[str]:
        return []

    def open(self, name: str) -> Source:
        if name:
            raise FileFormatError(
                f"the shard {quoted(name)} cannot be found from an open file. Pass the path."
            )
        file = self._file
        raw = getattr(file, "raw", file)
        # A subclass may give other bytes than its descriptor does.
        is_on_disk = type(file) in _PLAIN and type(raw) is io.FileIO and hasattr(os, "preadv")
        source: Source
        if is_on_disk and stat.S_ISREG(os.fstat(raw.fileno()).st_mode):
            file.flush()
            # Lazy tensors may outlive the caller's descriptor.
            source = _OnDisk(Path(self._name), io.FileIO(os.dup(raw.fileno())))
        else:
            # A BytesIO shares its bytes with `getvalue` until it is next written.
            file = io.BytesIO(file.getvalue()) if type(file) is io.BytesIO else file
            source = FileObject(file, self.describe())
        source.name, source.stem = self.describe(), Path(self._path).stem or Source.stem
        return source
