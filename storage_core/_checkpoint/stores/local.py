"""A folder on this machine, and a file that the user has opened."""

from __future__ import annotations

import errno
import io
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from storage_core._base.sizes import MIB
from storage_core._checkpoint import atomic, file_locks
from storage_core._checkpoint.stores.base import Sink, Store, Write
from storage_core.errors import InvalidArgumentError

_WRITE_BACK_BYTES, _BEHIND_BYTES = 16 * MIB, 256 * MIB


class LocalStore(Store):
    def __init__(self, path: Path) -> None:
        self._path = path.absolute()  # A save in the background may outlast a `chdir`.
        self.key = os.path.realpath(path)

    def describe(self, name: str = "") -> str:
        return str(self._path / name)

    @contextmanager
    def replace(self, name: str, size: int) -> Iterator[Write]:
        with atomic.replacing(self._path / name) as file:
            yield _with_early_write_back(file)

    @contextmanager
    def create(self, name: str, size: int, like: str | None = None) -> Iterator[Write]:
        with atomic.creating(self._path / name, self._path / like if like else None) as file:
            yield _with_early_write_back(file)

    def make(self) -> None:
        missing = [folder for folder in (self._path, *self._path.parents) if not folder.exists()]
        self._path.mkdir(parents=True, exist_ok=True)
        for folder in missing:
            atomic.sync_folder(folder.parent)

    def names(self) -> list[str]:
        return os.listdir(self._path)

    def read(self, name: str) -> bytes | None:
        try:
            return (self._path / name).read_bytes()
        except (FileNotFoundError, IsADirectoryError):
            return None

    def delete(self, name: str) -> None:
        (self._path / name).unlink(missing_ok=True)
        atomic.sync_folder(self._path)

    def abandon(self, name: str) -> None:
        atomic.clear_temporaries(self._path, atomic.temporary_prefix(name))

    def holding(self, name: str = "") -> AbstractContextManager[object]:
        return file_locks.holding(self._path / name)

    def is_held(self, name: str) -> bool:
        return file_locks.is_held(self._path / name)


def _with_early_write_back(file: BinaryIO) -> Write:
    """Have the disk work while we write, which leaves little for the sync to wait for.

    The same few pages of the cache then serve the whole file. Fresh ones cost far more in a virtual
    machine, and may push out what the program is reading.
    """
    begun = written = 0

    def write(data: memoryview) -> None:
        nonlocal begun, written
        written += file.write(data)
        if written - begun >= _WRITE_BACK_BYTES:
            # Linux starts to write the dirty pages of the range, and frees those that are written.
            start = max(begun - _BEHIND_BYTES, 0)
            with suppress(OSError, AttributeError):
                os.posix_fadvise(file.fileno(), start, written - start, os.POSIX_FADV_DONTNEED)
            begun = written

    return write


class OpenFile(Sink):
    """Is written from where it stands, and left open. It need not be seekable."""

    def __init__(self, file: Any) -> None:
        is_closed = getattr(file, "closed", False)
        if (
            is_closed
            or isinstance(file, io.TextIOBase)
            or not getattr(file, "writable", lambda: True)()
        ):
            raise InvalidArgumentError('A file to save into must be open in the mode "wb".')
        self._file, self.key = file, id(file)

    @contextmanager
    def replace(self, name: str, size: int) -> Iterator[Write]:
        yield self._write
        if hasattr(self._file, "flush"):
            self._file.flush()

    def _write(self, data: memoryview) -> None:
        while data:
            # It gets a copy, since nothing stops it from keeping what it is given.
            count = self._file.write(bytes(data))
            if count == 0 or (count is None and isinstance(self._file, io.RawIOBase)):
                raise BlockingIOError(errno.EAGAIN, "The file takes no more bytes")
            data = data[len(data) if count is None else count :]
