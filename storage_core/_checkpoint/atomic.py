"""Replaces a file in one step: after an error, a kill or a power cut it is all old or all new."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from storage_core._checkpoint.text import printable
from storage_core.errors import InvalidArgumentError

_DESCRIPTORS = "/proc/self/fd"
_ACL = "system.posix_acl_access"
# The other attributes grant privileges or vouch for the old content.
_KEPT_ATTRIBUTES = ("user.", "system.", "security.selinux")


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Give a new file, which takes the name, owner and permissions of `path` if all goes well.

    A link at `path` is replaced, not followed: its target may be a blob that a cache shares.
    """
    old = _status(path)
    temporary = path.absolute().with_name(f".storage-core-{os.urandom(8).hex()}.tmp")
    try:
        # Whoever opens the new file before it has the old one's permissions could go on reading.
        mode = 0o666 if old is None else 0o600
        unnamed = _open_unnamed(temporary.parent, mode)
        create = partial(os.open, mode=mode)
        with (
            open(temporary, "xb", opener=create) if unnamed is None else open(unnamed, "wb") as file
        ):
            descriptor = file.fileno()
            if old is not None:
                _copy_access(path, old, descriptor)
            yield file
            file.flush()
            os.fsync(descriptor)
            if unnamed is not None:
                # The path is absolute, so `src_dir_fd` only selects linkat, which follows links.
                os.link(f"{_DESCRIPTORS}/{unnamed}", temporary, src_dir_fd=unnamed)
            if old is not None:
                # Only root may give a file away. It comes last, as linking can need the owner.
                with suppress(OSError, AttributeError):
                    os.fchown(descriptor, old.st_uid, -1)
        os.replace(temporary, temporary.with_name(path.name))
        _sync_folder(temporary.parent)
    except OSError as error:
        if error.errno is None:
            raise
        # The error would name no file, or one that the user never saw.
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        with suppress(OSError):
            os.unlink(temporary)


def _copy_access(path: Path, old: os.stat_result, descriptor: int) -> None:
    """Give the new file the old one's group, attributes and mode, and nobody more access."""
    # Not every system has these calls, and not every file system has what they set.
    unsupported = suppress(OSError, AttributeError)
    with unsupported:  # Only a member may choose a group.
        os.fchown(descriptor, -1, old.st_gid)
    with unsupported:  # The folder may have passed on a list that the old file did not have.
        os.removexattr(descriptor, _ACL)
    is_same_group = os.fstat(descriptor).st_gid == old.st_gid
    with unsupported:
        for name in os.listxattr(path):
            try:
                if name.startswith(_KEPT_ATTRIBUTES):
                    os.setxattr(descriptor, name, os.getxattr(path, name))
            except OSError:  # With a list, the group's bits are the most that anyone on it may do.
                is_same_group &= name != _ACL
    mode = old.st_mode & 0o777
    with unsupported:
        os.fchmod(descriptor, mode if is_same_group else mode & (0o707 | (mode & 0o7) << 3))


def _sync_folder(folder: Path) -> None:
    with suppress(OSError):  # The file is in place, and not every system can sync a folder.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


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


def _open_unnamed(folder: Path, mode: int) -> int | None:
    """Where the system can, make a file with no name yet, so that a kill leaves nothing behind."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir(_DESCRIPTORS):
        with suppress(OSError):
            return os.open(folder, os.O_TMPFILE | os.O_WRONLY, mode)
    return None
