"""`hf://org/repo[@revision][/path]`: files of the Hub, by ranges or through its cache.

The revision is resolved once, so all the files of a load belong to one commit. The commit's list of
files is kept in the cache, so that the same checkpoint is chosen when the Hub is out of reach.
"""

from __future__ import annotations

import errno
import json
import os
import re
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from storage_core._checkpoint.atomic import replacing
from storage_core._checkpoint.sources import web, web_options
from storage_core._checkpoint.sources.base import (
    Folder,
    Mapper,
    Source,
    as_os_error,
    import_extra,
    without_secrets,
)
from storage_core._checkpoint.sources.local import LocalFolder
from storage_core._checkpoint.text import quoted
from storage_core.errors import InvalidArgumentError

_ADDRESS = re.compile(
    r"(?i:hf)://(?:(?P<kind>model|dataset|space)s/)?(?P<repo>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(?P<path>.*))?"
)
_OPTIONS = ("token", "cache_dir", "endpoint", "local_files_only")
# No other file in a folder is chosen before these, or with a variant before that variant of them.
_FIRST_CHOICE = re.compile(r"model(\.[^.]+)?\.safetensors(\.index(\.[^.]+)?\.json)?")
# Once loads have wanted this share of a file, it is fetched whole, and so is cached for the next.
_WHOLE_SHARE = 0.25


def locate(url: str, options: dict[str, Any]) -> tuple[Folder, str | None]:
    url = url.partition("?")[0]
    address = _ADDRESS.fullmatch(url)
    if address is None or ".." in re.split(r"[/\\@]", unquote(url)):
        raise InvalidArgumentError(
            f"{quoted(without_secrets(url))} is not of the form "
            "hf://org/repo[@revision][/file or folder]."
        )
    if unknown := [key for key in options if key not in _OPTIONS]:
        raise InvalidArgumentError(
            f"The storage_options of hf:// are {', '.join(_OPTIONS)}, not {quoted(unknown)}."
        )
    repository = _Repository(url, address, options)
    path = PurePosixPath(address["path"] or "")
    if path in repository.files:
        return HubFolder(repository, path.parent), path.name
    if path.parts and not any(path in file.parents for file in repository.files):
        raise repository.lacks(path)
    return HubFolder(repository, path), None


class _Repository:
    """One commit of a repository.

    Attributes:
        files: All its files if `is_listed`, and otherwise those that are cached.
    """

    def __init__(self, url: str, address: re.Match[str], options: dict[str, Any]) -> None:
        self.name = url.removesuffix(address["path"] or "").rstrip("/")
        self._hub = hub = import_extra("huggingface_hub", "hub", "Loading from hf://")
        constants = import_extra("huggingface_hub.constants", "hub", "Loading from hf://")
        self._errors = import_extra("huggingface_hub.errors", "hub", "Loading from hf://")
        self._where = {"repo_id": address["repo"], "repo_type": address["kind"] or "model"}
        self._options = options
        with as_os_error(self.name):
            self._cache = Path(options.get("cache_dir") or constants.HF_HUB_CACHE).expanduser()
            self._api = hub.HfApi(endpoint=options.get("endpoint"), token=options.get("token"))
            self._commit = self._resolve(address["revision"] and unquote(address["revision"]))
            folder = self._cache / f"{self._where['repo_type']}s/{address['repo']}".replace(
                "/", "--"
            )
            listed = self._listing(folder / "storage-core" / f"{self._commit}.json")
            self.is_listed = listed is not None
            if listed is None:
                snapshot = folder / "snapshots" / self._commit
                cached = [file for file in snapshot.rglob("*") if file.is_file()]
                listed = [file.relative_to(snapshot).as_posix() for file in cached]
            self.files = set(map(PurePosixPath, listed))

    def _resolve(self, revision: str | None) -> str:
        resolve = partial(
            self._api.resolve_revision, **self._where, revision=revision, cache_dir=self._cache
        )
        try:
            found = resolve(local_files_only=bool(self._options.get("local_files_only")))
        except Exception as error:
            if _status(error) == 429:
                with suppress(Exception):
                    return str(resolve(local_files_only=True).resolved)
            raise
        return str(found.resolved)

    def _listing(self, record: Path) -> list[str] | None:
        """Return the commit's files, from our record, from huggingface_hub's or from the Hub."""
        where = {**self._where, "revision": self._commit}
        with suppress(OSError, ValueError):
            return list(json.loads(record.read_bytes()))
        with suppress(self._errors.CachedRepoTreeNotFoundError):
            tree = self._hub.get_cached_repo_tree(**where, cache_dir=self._cache)
            return [file.path for file in tree]
        self._failure = "local_files_only is set"
        if self._options.get("local_files_only"):
            return None
        try:
            listed = list(self._api.list_repo_files(**where))
        except Exception as error:
            if (status := _status(error)) and status < 500 and status != 429:
                raise
            self._failure = f"it answered {status}" if status else type(error).__name__
            return None
        with suppress(OSError):  # A cache may be read-only.
            record.parent.mkdir(parents=True, exist_ok=True)
            with replacing(record) as file:
                file.write(json.dumps(listed).encode())
        return listed

    def ranges(self, path: PurePosixPath) -> Source | None:
        """Open a file to be read by ranges, unless it is cached or can only be fetched whole."""
        where = {**self._where, "filename": str(path), "revision": self._commit}
        is_offline = self._options.get("local_files_only") or self._hub.is_offline_mode()
        # An index or a configuration is wanted whole, and offline too.
        if is_offline or path not in self.files or path.suffix == ".json":
            return None
        if isinstance(self._hub.try_to_load_from_cache(**where, cache_dir=self._cache), str):
            return None
        url = self._hub.hf_hub_url(**where, endpoint=self._options.get("endpoint"))
        with web.unless_refused():  # huggingface_hub can say why, or may be set up to get through.
            file = web.WebFile(self._server, url, f"{self.name}/{path}")
            file.is_atomic = True
            return file
        return None

    @cached_property
    def _server(self) -> web.Server:
        headers = self._hub.utils.build_hf_headers(token=self._options.get("token"))
        return web.Server(web_options.parse({"headers": headers}, "hf"), keeps_redirects=True)

    def fetch(self, path: PurePosixPath) -> Path:
        # Asking for a file that is not there gives errors that blame the connection.
        if path not in self.files:
            raise self.lacks(path)
        arguments = {**self._where, "revision": self._commit, **self._options}
        with as_os_error(f"{self.name}/{path}"):
            try:
                return Path(self._hub.hf_hub_download(filename=str(path), **arguments))
            except self._errors.LocalEntryNotFoundError as error:
                if self._options.get("local_files_only") or self._hub.is_offline_mode():
                    raise
                raise ConnectionError(f"it is not cached: {error.__cause__ or error}") from None

    def lacks(self, path: PurePosixPath, advice: str = "") -> FileNotFoundError:
        where = "the repository"
        if not self.is_listed:
            where = f"the cache, and the Hub is not in reach ({self._failure})"
        message = f"No such file in {where}{advice}"
        return FileNotFoundError(errno.ENOENT, message, f"{self.name}/{path}")


def _status(error: Exception) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


class HubFolder(Folder):
    is_local = downloads = True

    def __init__(self, repository: _Repository, path: PurePosixPath) -> None:
        self._repository, self._path = repository, path
        self._cache = LocalFolder(Path())

    def describe(self, name: str = "") -> str:
        return "/".join((self._repository.name, *(self._path / name).parts))

    def names(self) -> list[str]:
        depth = len(self._path.parts)
        files = self._repository.files
        names = {file.parts[depth] for file in files if self._path in file.parents}
        if self._repository.is_listed:
            return list(names)
        # The cache may hold only a variant or an adapter, so assume that the plain model exists.
        names = set(filter(_FIRST_CHOICE.fullmatch, names))
        if not names:
            advice = ". Name a cached file, since only the Hub can tell which is the model"
            raise self._repository.lacks(self._path / "model.safetensors", advice)
        is_sharded = "model.safetensors.index.json" in names
        return list(names if is_sharded else names | {"model.safetensors"})

    def open(self, name: str) -> Source:
        ranges = self._repository.ranges(self._path / name)
        return self._fetch(name) if ranges is None else _HubFile(ranges, partial(self._fetch, name))

    def _fetch(self, name: str) -> Source:
        source = self._cache.open_path(self._repository.fetch(self._path / name))
        source.name = self.describe(name)
        return source


class _HubFile(Source):
    """A file that is read by ranges until much of it is wanted, and from the cache after that."""

    def __init__(self, ranges: Source, fetch: Callable[[], Source]) -> None:
        self.name, self.stem, self.size = ranges.name, ranges.stem, ranges.size
        self._ranges = self._current = ranges
        self._fetch, self._wanted = fetch, 0
        self._locks: dict[int, threading.Lock] = {}  # A forked child needs one that is free.
        self.read_like(ranges)

    def prepare(self, nbytes: int) -> None:
        self._wanted += nbytes
        if self._wanted > self.size * _WHOLE_SHARE:
            self._whole()

    def read_into(self, buffers: list[memoryview], position: int) -> None:
        if self._current is self._ranges:
            with web.unless_refused():  # A mirror may serve no ranges.
                return self._ranges.read_into(buffers.copy(), position)
        return self._whole().read_into(buffers, position)

    def mapping(self) -> tuple[Mapper, int] | None:
        return self._whole().mapping()

    def require_unchanged(self) -> None:
        self._current.require_unchanged()

    def close(self) -> None:
        self._ranges.close()
        self._current.close()

    def _whole(self) -> Source:
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if self._current is self._ranges:
                self._current = self._fetch()
                self.read_like(self._current)
        return self._current
