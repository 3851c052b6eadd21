"""Where bytes come from. The places are `local`, `file_object`, `web`, `hub` and `remote`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, BinaryIO, TypeAlias

from storage_core._checkpoint.sources import file_object, hub, local, remote, web
from storage_core._checkpoint.sources.base import Folder
from storage_core._checkpoint.sources.urls import url_or_path
from storage_core._checkpoint.text import quoted
from storage_core.errors import InvalidArgumentError

Location: TypeAlias = local.PathLike | BinaryIO


def locate(path: Any, options: Mapping[str, Any] | None) -> tuple[Folder, str | None]:
    """Return the folder that `path` is or lies in and, if it is a file, its name there."""
    if options is not None and not isinstance(options, Mapping):
        raise InvalidArgumentError(f"storage_options must be a dict, not {type(options).__name__}.")
    url, path = url_or_path(path)
    if url is not None:
        scheme = url.partition("://")[0].lower()
        place = {"hf": hub.locate, "http": web.locate, "https": web.locate}
        return place.get(scheme, remote.locate)(url, dict(options or {}))
    if options:
        raise InvalidArgumentError(f"storage_options is for URLs, and {quoted(path)} is not one.")
    if hasattr(path, "read") and not isinstance(path, os.PathLike):
        return file_object.locate(path)
    return local.locate(path)
