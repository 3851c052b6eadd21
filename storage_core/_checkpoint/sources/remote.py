"""Any URL that fsspec knows, read by byte ranges.

Nothing here trusts the server: each reply must have the length that was asked for, and the file's
size and version must be the same after a load as before it.
"""

from __future__ import annotations

import posixpath
import threading
from collections import deque
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import quote, unquote

from storage_core._base.fork import importing
from storage_core._base.sizes import MIB
from storage_core._checkpoint.sources import local
from storage_core._checkpoint.sources.base import (
    Folder,
    Source,
    as_os_error,
    import_extra,
    without_secrets,
)
from storage_core._checkpoint.text import printable
from storage_core.errors import InvalidArgumentError

# The keys under which file systems report a file's version, in lower case.
_VERSION_KEYS = ("size", "etag", "last-modified", "lastmodified", "last_modified", "mtime")
_DOWNLOAD_FIRST = "Put simplecache:: before the URL to download the file first."


def locate(url: str, options: dict[str, Any]) -> tuple[Folder, str | None]:
    fsspec = import_extra("fsspec", "remote", "Loading from a URL")
    shown = without_secrets(url)
    try:
        with importing():
            system, path = fsspec.url_to_fs(url, **options)
    except (ImportError, TypeError, ValueError) as error:
        advice = " The extra `remote` covers HTTP." if isinstance(error, ImportError) else ""
        raise InvalidArgumentError(f"{printable(shown)}: fsspec says: {error}.{advice}") from error
    except Exception:
        with as_os_error(shown):
            raise
    if "local" in system.protocol:
        return local.locate(path)
    is_web = path.startswith(("http://", "https://"))
    path, mark, query = path.partition("?") if is_web else (path, "", "")
    with as_os_error(shown):
        system.invalidate_cache()
        # A web server does not say what is a folder, and listing a file would download it.
        is_folder = path.endswith("/") if is_web else system.info(path)["type"] == "directory"
    if is_folder:
        return RemoteFolder(system, path, mark + query, shown, is_web), None
    parent, name = posixpath.split(path)
    folder = RemoteFolder(system, parent, mark + query, shown.rpartition("/")[0], is_web)
    return folder, folder.name_of(name)


class RemoteFolder(Folder):
    def __init__(self, system: Any, path: str, query: str, shown: str, is_web: bool) -> None:
        self._system, self._path, self._query, self._is_web = system, path, query, is_web
        self._shown = shown.rstrip("/")
        self._spellings: dict[str, str] = {}

    def describe(self, name: str = "") -> str:
        return f"{self._shown}/{name}"

    def name_of(self, path: str) -> str:
        """Return the name of the file at `path`, and keep how the server spells it."""
        spelling = posixpath.basename(path.rstrip("/"))
        name = unquote(spelling) if self._is_web else spelling
        self._spellings[name] = spelling
        return name

    def names(self) -> list[str]:
        with as_os_error(self._shown):
            listed = self._system.ls(self._path + self._query, detail=False)
        return [name for name in map(self.name_of, listed) if "/" not in name]

    def open(self, name: str) -> Source:
        # Unquoted, a shard named %2e%2e/x would leave the folder.
        spelling = self._spellings.get(name, quote(name) if self._is_web else name)
        path = posixpath.join(self._path, spelling) + self._query
        return RemoteFile(self._system, path, self.describe(name))


class RemoteFile(Source):
    request_bytes = MIB
    is_remote = True

    def __init__(self, system: Any, path: str, name: str) -> None:
        self.name, self.stem = name, PurePosixPath(name).stem
        self._system, self._path = system, path
        # Only the asynchronous file systems promise that their files share no connection.
        self.threads = 4 if system.async_impl else 1
        self._turns = threading.Semaphore(self.threads)
        self._idle: deque[Any] = deque()
        self._version = self._current_version()
        if self._version.get("size") is None:
            raise OSError(f"{printable(name)}: the server gives no size. {_DOWNLOAD_FIRST}")
        self.size = int(self._version["size"])

    def read_into(self, buffers: list[memoryview], position: int) -> None:
        data = memoryview(self.read(position, sum(map(len, buffers))))
        for buffer in buffers:
            buffer[:], data = data[: len(buffer)], data[len(buffer) :]

    def read(self, position: int, most: int) -> bytes:
        wanted = min(most, self.size - position)
        if wanted <= 0:
            return b""
        with self._turns, as_os_error(self.name):
            try:
                file = self._idle.pop()
            except IndexError:
                file = self._system.open(self._path, "rb", cache_type="none")
            try:
                file.seek(position)
                data: bytes = file.read(wanted)
            except ValueError as error:
                raise OSError(f"the server may not serve ranges. {_DOWNLOAD_FIRST}") from error
            finally:
                self._idle.append(file)
        if len(data) != wanted:
            self.require_unchanged()
            raise OSError(
                f"{printable(self.name)}: the server sent {len(data)} bytes from byte {position} "
                f"on, where {wanted} were asked for. {_DOWNLOAD_FIRST}"
            )
        return data

    def require_unchanged(self) -> None:
        now = self._current_version()
        if any(now.get(key, value) != value for key, value in self._version.items()):
            raise self.changed()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def _current_version(self) -> dict[str, Any]:
        with as_os_error(self.name):
            self._system.invalidate_cache(self._path)
            facts = {key.lower(): value for key, value in self._system.info(self._path).items()}
        return {key: facts[key] for key in _VERSION_KEYS if key in facts}
