"""Replaces a file in one step: after an error, a kill or a power cut it is all old or all new."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from storage_core._io.text import printable
from storage_core.errors import InvalidArgumentError

_DESCRIPTORS = "/proc/self/fd"


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Give a new file, which takes the name, owner and permissions of `path` if all goes well.

    A link at `path` is replaced, not followed: its target may be a blob that a cache shares.
    """
    old = _status(path)
    temporary = f".storage-core-{os.urandom(8).hex()}.tmp"
    folder = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
    try:
        unnamed = _open_unnamed(folder)
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        descriptor = os.open(temporary, flags, 0o666, dir_fd=folder) if unnamed is None else unnamed
        with open(descriptor, "wb") as file:
            if old is not None:
                with suppress(OSError):  # Only a member may choose a group.
                    os.fchown(descriptor, -1, old.st_gid)
                with suppress(OSError):  # Not every file system has permissions.
                    os.fchmod(descriptor, old.st_mode & 0o777)
            yield file
            file.flush()
            os.fsync(descriptor)
            if unnamed is not None:
                os.link(f"{_DESCRIPTORS}/{unnamed}", temporary, dst_dir_fd=folder)
            if old is not None:
                # Only root may give a file away. It comes last, as linking can need the owner.
                with suppress(OSError):
                    os.fchown(descriptor, old.st_uid, -1)
        os.replace(temporary, path.name, src_dir_fd=folder, dst_dir_fd=folder)
        with suppress(OSError):  # The file is in place, and not every system can sync a folder.
            os.fsync(folder)
    except OSError as error:
        if error.errno is None:
            raise
        # The error would name no file, or one that the user never saw.
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        with suppress(OSError):
            os.unlink(temporary, dir_fd=folder)
        os.close(folder)


def _status(path: Path) -> os.stat_result | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    if stat.S_ISDIR(status.st_mode):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(path))
    if not stat.S_ISREG(status.st_mode):
        raise InvalidArgumentError(f"{printable(path)} is a pipe or a device. Save to a file.")
    return status


def _open_unnamed(folder: int) -> int | None:
    """Where the system can, make a file with no name yet, so that a kill leaves nothing behind."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir(_DESCRIPTORS):
        with suppress(OSError):
            return os.open(".", os.O_TMPFILE | os.O_WRONLY, 0o666, dir_fd=folder)
    return None
