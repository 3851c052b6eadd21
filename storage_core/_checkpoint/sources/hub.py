"""`hf://org/repo[@revision][/path]`: files that huggingface_hub fetches into its own cache.

The revision is resolved once, so all the files of a load belong to one commit.
"""

from __future__ import annotations

import errno
import re
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from storage_core._checkpoint.sources.base import Folder, Source, as_os_error, import_extra
from storage_core._checkpoint.sources.local import LocalFolder
from storage_core._checkpoint.text import quoted
from storage_core.errors import InvalidArgumentError

SCHEME = "hf://"

_ADDRESS = re.compile(
    r"(?:(?P<kind>dataset|space)s/)?(?P<repo>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(?P<path>.*))?"
)
_OPTIONS = ("token", "cache_dir", "endpoint", "local_files_only")


def locate(url: str, options: dict[str, Any]) -> tuple[Folder, str | None]:
    address = _ADDRESS.fullmatch(url.removeprefix(SCHEME))
    if address is None or ".." in re.split(r"[/\\@]", unquote(url)):
        raise InvalidArgumentError(
            f"{quoted(url)} is not of the form hf://org/repo[@revision][/file or folder]."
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
    """One commit of a repository, and its files."""

    def __init__(self, url: str, address: re.Match[str], options: dict[str, Any]) -> None:
        self.name = url.removesuffix(address["path"] or "").rstrip("/")
        self._hub = hub = import_extra("huggingface_hub", "hub", "Loading from hf://")
        where = {"repo_id": address["repo"], "repo_type": address["kind"]}
        revision = address["revision"] and unquote(address["revision"])
        with as_os_error(self.name):
            api = hub.HfApi(endpoint=options.get("endpoint"), token=options.get("token"))
            caching = {key: options[key] for key in options.keys() - {"endpoint"}}
            commit = api.resolve_revision(**where, revision=revision, **caching).resolved
            self._arguments = {**where, "revision": commit, **options}
            # Asking for a file that is not there gives errors that blame the connection.
            self.is_offline = bool(options.get("local_files_only"))
            try:
                listed = [] if self.is_offline else api.list_repo_files(**where, revision=commit)
            except Exception as error:
                if getattr(getattr(error, "response", None), "status_code", 500) < 500:
                    raise
                self.is_offline = True
            self.files = set(map(PurePosixPath, self._cached() if self.is_offline else listed))

    def _cached(self) -> list[str]:
        self._arguments["local_files_only"] = True
        folder = Path(self._hub.snapshot_download(**self._arguments, allow_patterns=[]))
        return [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()]

    def fetch(self, path: PurePosixPath) -> Path:
        if path not in self.files:
            raise self.lacks(path)
        with as_os_error(f"{self.name}/{path}"):
            return Path(self._hub.hf_hub_download(filename=str(path), **self._arguments))

    def lacks(self, path: PurePosixPath) -> FileNotFoundError:
        where = "the cache, and the Hub is not in reach" if self.is_offline else "the repository"
        return FileNotFoundError(errno.ENOENT, f"No such file in {where}", f"{self.name}/{path}")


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
        return list({file.parts[depth] for file in files if self._path in file.parents})

    def open(self, name: str) -> Source:
        source = self._cache.open_path(self._repository.fetch(self._path / name))
        source.name = self.describe(name)
        return source
