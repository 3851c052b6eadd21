"""What all URLs share: how one is told from a path, and how the files beside it are named."""

from __future__ import annotations

import os
import posixpath
import re
from typing import Any, Protocol
from urllib.parse import quote, unquote

from storage_core._checkpoint.sources.base import Folder, Source, as_os_error, without_secrets
from storage_core._checkpoint.text import printable
from storage_core.errors import InvalidArgumentError

DOWNLOAD_FIRST = "Put simplecache:: before the URL to download the file first."

# A single letter is a drive.
_SCHEME = re.compile(r"(?:\w+::)*[A-Za-z][\w+.-]+:(?P<slashes>//|[/\\])")
_FILE = re.compile(r"file://(localhost(?=/))?" + r"(/(?=[a-z]:))?" * (os.name == "nt"), re.I)


def url_or_path(location: Any) -> tuple[str | None, Any]:
    """Return a URL and None, or else None and the local path, whatever exists on the disk."""
    text = os.fsdecode(location) if isinstance(location, str | bytes | os.PathLike) else ""
    if file := _FILE.match(text):
        return None, unquote(text[file.end() :], errors="surrogateescape")
    if not (scheme := _SCHEME.match(text)):
        return None, location
    if scheme["slashes"] != "//":
        raise InvalidArgumentError(
            f"{printable(without_secrets(text.replace(':/', '://', 1)))} has lost a slash, as a "
            "URL does in a Path. Pass a URL as a str, or a local path of that name as an absolute "
            "one."
        )
    return text, None


class Store(Protocol):
    """What serves the URLs of a scheme."""

    def list(self, url: str, /) -> list[str]: ...

    def open(self, url: str, name: str, /) -> Source: ...


class UrlFolder(Folder):
    """On the web, names are quoted, and each file gets the query that the first had."""

    def __init__(self, store: Store, path: str, query: str, shown: str, is_web: bool) -> None:
        self._store, self._path, self._query, self._is_web = store, path, query, is_web
        self._shown = shown.rstrip("/")
        self._spellings: dict[str, str] = {}

    @classmethod
    def around(
        cls, store: Store, path: str, query: str, url: str, is_folder: bool, *, is_web: bool
    ) -> tuple[Folder, str | None]:
        """Return the folder that `path` is or lies in and, if it is a file, its name there."""
        shown = without_secrets(url)
        if is_folder:
            return cls(store, path, query, shown, is_web), None
        parent = path[: path.rfind("/") + 1]
        folder = cls(store, parent, query, shown.rpartition("/")[0], is_web)
        return folder, folder._name_of(path)

    def describe(self, name: str = "") -> str:
        return without_secrets(f"{self._shown}/{name}")

    def names(self) -> list[str]:
        with as_os_error(self._shown):
            listed = self._store.list(self._path + self._query)
        return [name for name in map(self._name_of, listed) if "/" not in name]

    def open(self, name: str) -> Source:
        # Unquoted, a shard named %2e%2e/x would leave the folder.
        spelling = self._spellings.get(name, quote(name) if self._is_web else name)
        path = posixpath.join(self._path, spelling) + self._query
        return self._store.open(path, self.describe(name))

    def _name_of(self, path: str) -> str:
        """Return the name of the file at `path`, and keep how the server spells it."""
        spelling = posixpath.basename(path.rstrip("/"))
        name = unquote(spelling) if self._is_web else spelling
        self._spellings[name] = spelling
        return name
