"""A seekable binary file of the caller's. All of it is the checkpoint, wherever it stands."""

from __future__ import annotations

import io
import os
import threading
from pathlib import Path
from typing import Any

from storage_core._checkpoint.sources.base import Folder, Source, as_os_error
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
    return _Alone(FileObject(file)), ""


class FileObject(Source):
    """It stays open, though not at the position that it had."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self._lock = threading.Lock()
        name = getattr(file, "name", None)
        self.name = f"<{type(file).__name__}>"
        if isinstance(name, str) and name:
            self.name, self.stem = name, Path(name).stem
        # Any other kind may decompress or download, be slow to seek, or belong to one thread.
        self._is_plain = isinstance(file, _PLAIN)
        if not self._is_plain:
            self.threads = 1
        self._version = self._current_version()
        self.size = self._version[0]

    def read_into(self, buffers: list[memoryview], position: int) -> None:
        with self._lock, as_os_error(self.name):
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
        with self._lock, as_os_error(self.name):
            self._file.seek(0, os.SEEK_END)
            size = self._file.tell()
            raw = getattr(self._file, "raw", self._file)
            is_on_disk = isinstance(raw, io.FileIO)
            return size, os.fstat(raw.fileno()).st_mtime_ns if is_on_disk else None


class _Alone(Folder):
    """The folder of a file object, which holds nothing else."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def describe(self, name: str = "") -> str:
        return self._source.name

    def names(self) -> list[str]:
        return []

    def open(self, name: str) -> Source:
        if name:
            raise FileFormatError(
                f"the shard {quoted(name)} cannot be found from an open file. Pass the path."
            )
        return self._source
