"""Replaces a file in one step: after an error, a kill or a power cut it is all old or all new."""

from __future__ import annotations

import errno
import os
import shutil
import stat
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from storage_core._checkpoint import file_locks
from storage_core._checkpoint.text import printable
from storage_core.errors import InvalidArgumentError

_DESCRIPTORS = "/proc/self/fd"
# How mounts of buckets say that they lack a call.
_UNSUPPORTED = (errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL)
_ACL = "system.posix_acl_access"
# The other attributes grant privileges or vouch for the old content.
_KEPT_ATTRIBUTES = ("user.", "system.", "security.selinux")


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Give a new file, which takes the name, owner and permissions of `path` if all goes well.

    A link at `path` is replaced, not followed: its target may be a blob that a cache shares.
    """
    old = _status(path)
    prefix = temporary_prefix(path.name)
    temporary = path.absolute().with_name(f"{prefix}{os.urandom(8).hex()}.tmp")
    try:
        with naming(path), ExitStack() as until_renamed:
            # Whoever opens this file before it has the old one's permissions could go on reading.
            mode = 0o666 if old is None else 0o600
            unnamed = _open_unnamed(temporary.parent, mode)
            if unnamed is None:
                clear_temporaries(temporary.parent, prefix)
            create = partial(os.open, mode=mode)
            with (
                open(temporary, "xb", opener=create)
                if unnamed is None
                else open(unnamed, "wb") as file
            ):
                descriptor = file.fileno()
                if unnamed is None:
                    until_renamed.enter_context(file_locks.holding(temporary))
                if old is not None:
                    _copy_access(path, old, descriptor)
                yield file
                _sync(file)
                if unnamed is not None:
                    # The path is absolute, so `src_dir_fd` just selects linkat, to follow links.
                    os.link(f"{_DESCRIPTORS}/{unnamed}", temporary, src_dir_fd=unnamed)
                if old is not None:
                    # Only root may give a file away. It comes last, as linking can need the owner.
                    with suppress(OSError, AttributeError):
                        os.fchown(descriptor, old.st_uid, -1)
            _rename(temporary, temporary.with_name(path.name), is_new=old is None)
        sync_folder(temporary.parent)
    finally:
        with suppress(OSError):
            os.unlink(temporary)


@contextmanager
def creating(path: Path, like: Path | None = None) -> Iterator[BinaryIO]:
    """Give a file under a name that is free, with the permissions of `like` if that exists."""
    old = None if like is None else _status(like)
    create = partial(os.open, mode=0o666 if old is None else 0o600)
    with naming(path), open(path, "xb", opener=create) as file:
        try:
            if like is not None and old is not None:
                _copy_access(like, old, file.fileno())
                with suppress(OSError, AttributeError):
                    os.fchown(file.fileno(), old.st_uid, -1)
            yield file
            _sync(file)
        except BaseException:
            with suppress(OSError):
                os.unlink(path)
            raise
    sync_folder(path.parent)


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Name `path` in the system's errors, which name no file, or one that the user never saw."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error


def temporary_prefix(name: str) -> str:
    """Return how the temporary files for one name begin, whatever its length."""
    return f".storage-core-{zlib.crc32(os.fsencode(name)):08x}-"


def clear_temporaries(folder: Path, prefix: str) -> None:
    """Remove what killed writers left. If a live one loses its file, its rename fails."""
    with suppress(OSError):
        for name in os.listdir(folder):
            if name.startswith(prefix) and not file_locks.is_held(folder / name):
                os.unlink(folder / name)


def _sync(file: BinaryIO) -> None:
    file.flush()
    try:
        os.fsync(file.fileno())
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


def _rename(temporary: Path, path: Path, *, is_new: bool) -> None:
    try:
        os.replace(temporary, path)
    except OSError as error:
        if error.errno not in (*_UNSUPPORTED, errno.EPERM, errno.EXDEV):
            raise
        if not is_new:
            raise OSError(
                error.errno,
                f"{error.strerror}. The old file cannot be replaced in one step, so it was kept. "
                "Save under a new name",
            ) from error
        with open(temporary, "rb") as source, creating(path) as target:
            shutil.copyfileobj(source, target)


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


def sync_folder(folder: Path) -> None:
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
