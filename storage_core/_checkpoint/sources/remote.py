"""Any other URL that fsspec knows, read by byte ranges.

Nothing here trusts the server: each reply must have the length that was asked for, and the file's
version must be the same for each handle on it, and after a load as before it.
"""

from __future__ import annotations

import hashlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from storage_core._base.fork import importing
from storage_core._base.sizes import MIB
from storage_core._checkpoint.sources import local, s3, web
from storage_core._checkpoint.sources.base import (
    MOST_REQUESTS,
    Folder,
    Source,
    as_os_error,
    import_extra,
    inherited,
    raise_alone,
    without_secrets,
)
from storage_core._checkpoint.sources.calls import retried
from storage_core._checkpoint.sources.urls import DOWNLOAD_FIRST, UrlFolder
from storage_core._checkpoint.text import printable
from storage_core._copy import staging
from storage_core.errors import InvalidArgumentError

T = TypeVar("T")

# fsspec shows no progress within a read. So reads grow only while they are quick, and one that
# takes long has stalled.
_FIRST_READ_BYTES, _LEAST_READ_BYTES = MIB // 2, MIB // 16
_QUICK_SECONDS = 2

# The keys under which file systems report a file's version, in lower case.
_VERSION_KEYS = (
    *("size", "etag", "generation", "sha", "md5", "created"),
    *("last-modified", "lastmodified", "last_modified", "mtime", "modify", "modificationtime"),
)


def file_system(url: str, options: dict[str, Any], purpose: str) -> tuple[Any, str]:
    """Return the file system that serves a URL, and the path there."""
    fsspec = import_extra("fsspec", "remote", purpose)
    shown = without_secrets(url)
    with as_os_error(shown):
        try:
            with importing():
                system, path = fsspec.url_to_fs(url, **options)
                system = s3.widened(system) if s3.is_s3fs(system) else system
        except (ImportError, TypeError, ValueError) as error:
            cause = without_secrets(str(error))
            raise_alone(InvalidArgumentError(printable(f"{shown}: fsspec says: {cause}.")))
    return system, path


def locate(url: str, options: dict[str, Any]) -> tuple[Folder, str | None]:
    system, path = file_system(url, options, "Loading from a URL")
    shown = without_secrets(url)
    if "local" in system.protocol:
        return local.locate(path)
    is_web = path.startswith(("http://", "https://"))  # Behind a cache.
    path, mark, query = path.partition("?") if is_web else (path, "", "")
    store = _FileSystem(system, shown)
    with as_os_error(shown):
        system.invalidate_cache()
    # A web server does not say what is a folder, and listing a file would download it.
    is_folder = path.endswith("/") if is_web else store.is_folder(path)
    return UrlFolder.around(store, path, mark + query, url, is_folder, is_web=is_web)


class _FileSystem:
    def __init__(self, system: Any, name: str) -> None:
        self.system, self._name, self._process = system, name, os.getpid()
        self.is_cache = hasattr(type(system), "save_cache")
        self.origin = system.fs if self.is_cache else system  # A cache's look-ups list the folder.
        # Only the asynchronous file systems promise that their files share no connection. A cache
        # claims to be one if what is behind it is.
        self.is_concurrent = bool(system.async_impl) and not self.is_cache
        self._signed = s3.server_for(system) if s3.is_s3fs(system) else None

    def call(self, name: str, function: Callable[..., T], *arguments: Any) -> T:
        return retried(name, partial(function, *arguments), apart=self.is_concurrent)

    def is_folder(self, path: str) -> bool:
        return bool(self.call(self._name, self.origin.info, path)["type"] == "directory")

    def list(self, path: str) -> list[str]:
        return list(retried(self._name, lambda: self.origin.ls(path, detail=False), apart=False))

    def open(self, path: str, name: str) -> Source:
        if os.getpid() != self._process and self.system.async_impl:
            raise inherited(name)
        if self._signed is not None:
            with web.unless_refused():  # As by a bucket that takes no signature in a URL.
                return s3.SignedFile(self._signed, self.system, path, name)
        if not getattr(type(self.system), "local_file", False):
            return RemoteFile(self, path, name)
        # A cache of whole files. Its copy may differ from what the server says of the file now.
        source = self.call(name, self._download, path)
        source.name, source.stem = name, PurePosixPath(name).stem
        return source

    def keeping(self, path: str, version: Mapping[str, Any]) -> Any:
        """Return the file system to read with. A cache would mix the blocks of two versions."""
        system = self.system
        if not self.is_cache:
            return system
        digest = hashlib.sha256(repr((path, sorted(version.items()))).encode()).hexdigest()
        own = {"cache_storage": os.path.join(system.storage[-1], digest)}
        with as_os_error(self._name):
            return type(system)(*system.storage_args, **system.storage_options | own)

    def _download(self, path: str) -> Source:
        system = self.system
        place = Path(system.storage[-1], system.hash_name(path))
        is_new = not place.exists()
        try:
            with system.open(path, "rb") as copy:
                return local.LocalFile(Path(copy.name))
        except BaseException as error:
            if is_new:  # The cache would take a part of the file for all of it.
                place.unlink(missing_ok=True)
            if isinstance(error, FileNotFoundError):  # It says so whatever the cause.
                self.origin.info(path)
                raise ConnectionError("the server found the file only at a second try") from None
            raise


class RemoteFile(Source):
    request_bytes = MIB
    is_remote = True

    def __init__(self, store: _FileSystem, path: str, name: str) -> None:
        self.name, self.stem = name, PurePosixPath(name).stem
        self._store, self._path = store, path
        self._process, self._read_bytes = os.getpid(), _FIRST_READ_BYTES
        self.threads = MOST_REQUESTS if store.is_concurrent else 1
        self._turns = threading.Semaphore(self.threads)
        self._idle: deque[Any] = deque()
        self._version = _version(self._facts())
        if self._version.get("size") is None:
            raise OSError(f"{printable(name)}: the server gives no size. {DOWNLOAD_FIRST}")
        self.size = int(self._version["size"])
        self._system = store.keeping(path, self._version)

    def read_into(self, buffers: list[memoryview], position: int) -> None:
        end, data = position + sum(map(len, buffers)), memoryview(b"")
        for buffer in buffers:
            while buffer:
                if not data:
                    data = memoryview(self._read_some(position, end - position))
                    position += len(data)
                count = min(len(buffer), len(data))
                buffer[:count] = data[:count]
                buffer, data = buffer[count:], data[count:] or memoryview(b"")

    def _read_some(self, position: int, wanted: int) -> bytes:
        self._require_own_process()
        # Each reply is new bytes, so together they are kept to the size of the staging memory.
        most = max(staging.chunk_bytes_among(self.threads), _LEAST_READ_BYTES)
        step, began = min(self._read_bytes, most), time.monotonic()
        try:
            with self._turns:
                data = self._store.call(self.name, self._read, position, min(wanted, step))
        except OSError:
            if time.monotonic() - began < _QUICK_SECONDS:
                self.require_unchanged()  # That is why a conditional request fails.
            raise
        if time.monotonic() - began > 4 * _QUICK_SECONDS:
            self._read_bytes = max(step // 2, _LEAST_READ_BYTES)
        elif len(data) == step and time.monotonic() - began < _QUICK_SECONDS:
            self._read_bytes = step * 2
        return data

    def _read(self, position: int, wanted: int) -> bytes:
        try:
            file = self._idle.pop()
        except IndexError:
            # A cache of blocks sets the type itself.
            settings = {} if self._store.is_cache else {"cache_type": "none"}
            file = self._system.open(self._path, "rb", **settings)
        with _discarding_on_failure(file):
            # A handle keeps to the version that it found, which need not be that of the others.
            self._require_same(getattr(file, "details", {}))
            file.seek(position)
            data: bytes = file.read(wanted)
        self._idle.append(file)
        if len(data) != wanted:
            raise OSError(
                f"the server sent {len(data)} bytes from byte {position} on, where {wanted} were "
                f"asked for. {DOWNLOAD_FIRST}"
            )
        return data

    def require_unchanged(self) -> None:
        self._require_own_process()
        self._require_same(self._facts())

    def close(self) -> None:
        while self._idle and os.getpid() == self._process:
            self._idle.pop().close()

    def _require_same(self, facts: Mapping[str, Any]) -> None:
        now = _version(facts)
        # A listing and a look-up may round the time of one version differently.
        keys = ("size", "etag") if now.get("etag") and self._version.get("etag") else now
        if any(now.get(key) != self._version[key] for key in keys if key in self._version):
            raise self.changed()

    def _require_own_process(self) -> None:
        if os.getpid() != self._process:
            raise inherited(self.name)

    def _facts(self) -> Any:
        with as_os_error(self.name):
            self._store.system.invalidate_cache(self._path)
        return self._store.call(self.name, self._store.origin.info, self._path)


@contextmanager
def _discarding_on_failure(file: Any) -> Iterator[None]:
    """Close a handle that fails, and make its cache forget the blocks that it was waiting for.

    fsspec counts a block as cached before it has come, and would then give zeros for it. A handle
    that was left to the garbage collector might record such a block of another's.
    """
    blocks = getattr(getattr(file, "cache", None), "blocks", None)
    if isinstance(blocks, set):
        file.cache.multi_fetcher = None  # It returns its errors as data.
    else:
        blocks = set()
    before = blocks.copy()
    try:
        yield
    except BaseException:
        blocks &= before
        with suppress(Exception):
            file.close()
        raise


def _version(facts: Mapping[str, Any]) -> dict[str, Any]:
    return {key.lower(): value for key, value in facts.items() if key.lower() in _VERSION_KEYS}
