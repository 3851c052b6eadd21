"""The errors that storage_core raises. Each also derives from the built-in that fits it."""

from __future__ import annotations

from typing import Any


class StorageError(Exception):
    """The base of every error below."""


class DeviceUnavailableError(StorageError, RuntimeError):
    """The device's plugin, driver or index is missing, or it was opened before a fork."""


class DeviceMismatchError(StorageError, TypeError):
    """Device memory was accessed as if it were on the host, or one launch spans two devices."""


class DTypeMismatchError(StorageError, TypeError):
    """Two dtypes differ where a call does not convert.

    Attributes:
        expected: The dtype that the call needed.
        got: The dtype that the data has.
    """

    def __init__(self, message: str, expected: Any = None, got: Any = None) -> None:
        super().__init__(message)
        self.expected = expected
        self.got = got


class UnsupportedDTypeError(StorageError, TypeError):
    """The dtype is not one of the 20, or the conversion would drop an imaginary part."""


class ShapeMismatchError(StorageError, ValueError):
    """Lengths differ, a view does not divide, or a reshape changes the size."""


class OutOfBoundsError(StorageError, IndexError):
    """A slice, an index or an extent lies outside its storage."""


class InvalidArgumentError(StorageError, ValueError):
    """An argument is malformed or out of range."""


class MetaStorageError(StorageError, RuntimeError):
    """Values were asked of meta storage, which has none."""


class BorrowError(StorageError, RuntimeError):
    """A wait for a guard would never end or has timed out, or memory in use was to be spilled."""


class BackendError(StorageError, RuntimeError):
    """A driver failed. Its own exception is the `__cause__`."""


class ReadOnlyError(StorageError, ValueError):
    """Read-only memory was to be written."""


class CopyRequiredError(StorageError, ValueError, BufferError):
    """The memory cannot be shared, and the call may not copy it."""


# In the other order CPython refuses `__new__`, by which Dask restores an error from a worker.
class OutOfMemoryError(MemoryError, StorageError):
    """The device is full or at its limit, or the size is above its largest allocation."""


class FileFormatError(StorageError, ValueError):
    """A file is not a valid checkpoint, or a pickle is damaged or from a later release."""
