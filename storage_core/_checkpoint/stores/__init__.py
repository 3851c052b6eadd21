"""Where bytes go. The places are in `local` and `remote`."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Mapping
from typing import Any

from storage_core._checkpoint.sources.base import without_secrets
from storage_core._checkpoint.sources.local import as_path
from storage_core._checkpoint.sources.remote import file_system
from storage_core._checkpoint.sources.urls import url_or_path
from storage_core._checkpoint.stores.base import Sink, Store
from storage_core._checkpoint.stores.local import LocalStore, OpenFile
from storage_core._checkpoint.stores.remote import RemoteStore, S3Store
from storage_core._checkpoint.text import printable, quoted
from storage_core.errors import InvalidArgumentError


def locate_folder(path: Any, options: Mapping[str, Any] | None) -> Store:
    """Return the folder at a path or URL, which need not exist yet."""
    if _is_open_file(path):
        raise InvalidArgumentError("Shards need the path or URL of a folder, not an open file.")
    return _locate(path, options, is_folder=True)[0]


def locate_file(path: Any, options: Mapping[str, Any] | None) -> tuple[Sink, str]:
    """Return where a file is to lie, and its name there."""
    if _is_open_file(path) and not options:
        return OpenFile(path), ""
    return _locate(path, options, is_folder=False)


def _is_open_file(path: object) -> bool:
    return hasattr(path, "write") and not isinstance(path, os.PathLike)


def _locate(path: Any, options: Mapping[str, Any] | None, *, is_folder: bool) -> tuple[Store, str]:
    if options is not None and not isinstance(options, Mapping):
        raise InvalidArgumentError(f"storage_options must be a dict, not {type(options).__name__}.")
    url, path = url_or_path(path)
    if url is None:
        if options:
            raise InvalidArgumentError(
                f"storage_options is for URLs, and {quoted(path)} is not one."
            )
        as_path(path)
    shown = os.fsdecode(path) if url is None else without_secrets(url)
    if not is_folder and shown.endswith((os.sep, "/")):
        raise InvalidArgumentError(
            f"{printable(shown)} is a folder. Add the file's name, or give max_shard_size."
        )
    if url is not None:
        if url.partition("://")[0].lower().rpartition("::")[2] in ("hf", "http", "https"):
            raise InvalidArgumentError(
                f"{printable(shown)} is a URL that can only be read. Save to a bucket, or to a "
                "local path and upload that."
            )
        system, path = file_system(url, dict(options or {}), "Saving to a URL")
        if "local" not in system.protocol:
            kind = S3Store if hasattr(type(system), "call_s3") else RemoteStore
            if is_folder:
                return kind(system, path, shown), ""
            folder, name = posixpath.split(path)
            if kind is S3Store and not folder:
                raise InvalidArgumentError(f"{printable(shown)} is a bucket. Add the file's name.")
            return kind(system, folder, shown.rpartition("/")[0]), name
    location = as_path(path)
    if is_folder:
        return LocalStore(location), ""
    return LocalStore(location.parent), location.name
