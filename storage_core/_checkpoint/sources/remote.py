"""Any other URL that fsspec knows, read by byte ranges.

Nothing here trusts the server: each reply must have the length that was asked for, and the file's
version must be the same for each handle on it, and after a load as before it.
"""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from storage_core._base.fork import importing
from storage_core._base.sizes import MIB
from storage_core._checkpoint.sources import local
from storage_core._checkpoint.sources.base import (
    Folder,
    Source,
    as_os_error,
    import_extra,
    raise_alone,
    without_secrets,
)
from storage_core._checkpoint.sources.urls import DOWNLOAD_FIRST, UrlFolder
from storage_core._checkpoint.text import printable
from storage_core.errors import InvalidArgumentError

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
    with as_os_error(shown):
        system.invalidate_cache()
        # A web server does not say what is a folder, and listing a file would download it.
        is_folder = path.endswith("/") if is_web else system.info(path)["type"] == "directory"
    return UrlFolder.around(_FileSystem(system), path, mark + query, url, is_folder, is_web=is_web)


class _FileSystem:
    def __init__(self, system: Any) -> None:
        self._system = system

    def list(self, path: str) -> list[str]:
        return list(self._system.ls(path, detail=False))

    def open(self, path: str, name: str) -> Source:
        if not getattr(self._system, "local_file", False):
            return RemoteFile(self._system, path, name)
        # A cache of whole files. Its copy may differ from what the server says of the file now.
        with as_os_error(name), self._system.open(path, "rb") as copy:
            source = local.LocalFile(Path(copy.name))
        source.name, source.stem = name, PurePosixPath(name).stem
        return source


class RemoteFile(Source):
    request_bytes = MIB
    is_remote = True

    def __init__(self, system: Any, path: str, name: str) -> None:
        self.name, self.stem = name, PurePosixPath(name).stem
        self._system, self._path, self._process = system, path, os.getpid()
        # Only the asynchronous file systems promise that their files share no connection.
        self.threads = 4 if system.async_impl else 1
        self._turns = threading.Semaphore(self.threads)
        self._idle: deque[Any] = deque()
        self._version = _version(self._facts())
        if self._version.get("size") is None:
            raise OSError(f"{printable(name)}: the server gives no size. {DOWNLOAD_FIRST}")
        self.size = int(self._version["size"])

    def read_into(self, buffers: list[memoryview], position: int) -> None:
        data = memoryview(self.read(position, sum(map(len, buffers))))
        for buffer in buffers:
            buffer[:], data = data[: len(buffer)], data[len(buffer) :]

    def read(self, position: int, most: int) -> bytes:
        wanted = min(most, self.size - position)
        if wanted <= 0:
            return b""
        self._require_own_process()
        try:
            with self._turns, as_os_error(self.name):
                data = self._read(position, wanted)
        except OSError:
            self.require_unchanged()  # That is why a conditional request fails.
            raise
        return data

    def _read(self, position: int, wanted: int) -> bytes:
        try:
            file = self._idle.pop()
        except IndexError:
            file = self._system.open(self._path, "rb", cache_type="none")
        try:
            # A handle keeps to the version that it found, which need not be the one of the others.
            self._require_same(getattr(file, "details", {}))
            file.seek(position)
            data: bytes = file.read(wanted)
        finally:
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
            raise self.inherited()

    def _facts(self) -> Any:
        with as_os_error(self.name):
            self._system.invalidate_cache(self._path)
            return self._system.info(self._path)


def _version(facts: Mapping[str, Any]) -> dict[str, Any]:
    return {key.lower(): value for key, value in facts.items() if key.lower() in _VERSION_KEYS}
