"""Source and Folder: all that the rest of a load knows about where bytes come from."""

from __future__ import annotations

import importlib
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, TypeAlias

from storage_core._base.fork import importing
from storage_core._checkpoint.text import printable
from storage_core.errors import FileFormatError, InvalidArgumentError, StorageError

Mapper: TypeAlias = Callable[[int, int], memoryview]
"""Maps a file from a start to an end. It is equal for all the sources that lie in that file."""

MOST_REQUESTS = 32
"""How many requests at once fill a link on which each is slow."""


class Source(ABC):
    """An open file, which any number of threads may read at once. Dropping it closes it.

    Attributes:
        name: What messages call it.
        stem: The name of a tensor that has none of its own.
        request_bytes: How many bytes can be read in the time that one more request costs.
        threads: How many threads should read it at once.
        is_sequential: Whether one thread should read it, from front to back.
        is_remote: Whether each request waits for a server.
    """

    name: str
    size: int
    stem = "tensor"
    request_bytes = 4096
    threads = 8
    is_sequential = False
    is_remote = False

    @abstractmethod
    def read_into(self, buffers: list[memoryview], position: int) -> None:
        """Fill the buffers, none of them empty, with consecutive bytes. This may empty the list."""

    def read_runs(self, memory: memoryview, position: int, offsets: list[int]) -> None:
        """Fill `memory` with runs of equal length, from each of `offsets` after `position`."""
        size = len(memory) // len(offsets)
        for number, offset in enumerate(offsets):
            self.read_into([memory[number * size : (number + 1) * size]], position + offset)

    def read(self, position: int, most: int) -> bytes:
        """Return `most` bytes, or as many as the file has from there on."""
        data = bytearray(max(min(most, self.size - position), 0))
        if data:
            self.read_into([memoryview(data)], position)
        return bytes(data)

    @contextmanager
    def reader(self) -> Iterator[Source]:
        """Give what one thread should read through. A sequential source keeps its place there."""
        yield self

    def read_like(self, other: Source) -> None:
        """Take on how another source likes to be read."""
        self.request_bytes, self.threads = other.request_bytes, other.threads
        self.is_remote = other.is_remote

    def prepare(self, nbytes: int) -> None:  # noqa: B027
        """Learn that so many more bytes are about to be read. A remote source may become local."""

    def mapping(self) -> tuple[Mapper, int] | None:
        """Return how to map the file that holds these bytes, and where in it they begin."""
        return None

    def require_unchanged(self) -> None:  # noqa: B027
        """Raise if the file was written since it was opened, as what was read may be a mixture."""

    def close(self) -> None:  # noqa: B027
        """Release the file. It is not read again."""

    def changed(self, how: str = "changed") -> FileFormatError:
        return FileFormatError(
            f"{printable(self.name)}: the file was {how} while it was being read. "
            "Load it again once it is complete."
        )


def inherited(name: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{printable(name)} was opened before this process was forked, and cannot be "
        "shared with the parent. Open it again in the child."
    )


class Folder(ABC):
    """Where a checkpoint's files lie. Their names count from here, and may hold a `/`.

    Attributes:
        is_local: Whether its files are on this machine, or are fetched to it to be mapped.
        downloads: Whether a file may have to be fetched, so that none is opened ahead of need.
    """

    is_local = False
    downloads = False

    @abstractmethod
    def describe(self, name: str = "") -> str:
        """Return what messages call one of its files, or with no name the folder."""

    @abstractmethod
    def names(self) -> list[str]:
        """List what lies directly in it."""

    def is_dead(self, name: str) -> bool:
        """Say whether a name that it lists is a link to nothing."""
        return False

    @abstractmethod
    def open(self, name: str) -> Source:
        """Open a file, or raise an `OSError` such as `FileNotFoundError`."""


def import_extra(module: str, extra: str, purpose: str) -> Any:
    """Import an optional dependency, or say which extra of ours installs it."""
    try:
        with importing():
            return importlib.import_module(module)
    except ImportError as error:
        raise InvalidArgumentError(
            f"{purpose} needs {module}, which cannot be imported: {error}. "
            f"Install the extra `{extra}`, as in storage-core[{extra}]."
        ) from error


def without_secrets(text: str) -> str:
    """Drop the passwords of URLs, and all from a query on: nothing marks where a signature ends."""
    return re.sub(r"://[^/]*@", "://", re.split(r"\?(?=\S)", text, maxsplit=1)[0])


@contextmanager
def as_os_error(name: str, *, keeps_cause: bool = False, verb: str = "read") -> Iterator[None]:
    """Raise whatever a client library fails with as an `OSError` that names the file.

    The client's own error is left out of the chain, as it may hold a signed URL.
    """
    try:
        yield
    except (StorageError, MemoryError):
        raise
    except Exception as error:
        kinds = (FileNotFoundError, PermissionError, TimeoutError, ConnectionError)
        kind = next((kind for kind in kinds if isinstance(error, kind)), OSError)
        # fsspec reports every failed look-up as a missing file, with the real reason as its cause.
        reason = error.__cause__ or error if kind is FileNotFoundError else error
        cause = printable(without_secrets(" ".join(f"{type(reason).__name__}: {reason}".split())))
        message = f"{printable(name)} cannot be {verb}: {cause.removeprefix('OSError: ')}"
        if keeps_cause:
            raise kind(message) from error
        raise_alone(kind(message))


def raise_alone(error: Exception) -> NoReturn:
    """Raise with no link to the error being handled, which `from None` would only hide."""
    try:
        raise error from None
    finally:
        error.__context__ = None
        del error
