"""`hf://org/repo[@revision][/path]`: files that huggingface_hub fetches into its own cache.

The revision is resolved once, so all the files of a load belong to one commit. The commit's list of
files is kept in the cache, so that the same checkpoint is chosen when the Hub is out of reach.
"""

from __future__ import annotations

import errno
import json
import re
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from storage_core._checkpoint.atomic import replacing
from storage_core._checkpoint.sources.base import (
    Folder,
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
        source = self._cache.open_path(self._repository.fetch(self._path / name))
        source.name = self.describe(name)
        return source
