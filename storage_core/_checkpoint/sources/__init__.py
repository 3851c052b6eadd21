"""Where bytes come from. Each module but `base` and `cursor` is one kind of place."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any, BinaryIO, TypeAlias

from storage_core._checkpoint.sources import file_object, hub, local, remote
from storage_core._checkpoint.sources.base import Folder
from storage_core._checkpoint.text import quoted
from storage_core.errors import InvalidArgumentError

Location: TypeAlias = local.PathLike | BinaryIO

_URL = re.compile(r"(\w+::)*[A-Za-z][\w+.-]+://")


def locate(path: Any, options: Mapping[str, Any] | None) -> tuple[Folder, str | None]:
    """Return the folder that `path` is or lies in and, if it is a file, its name there."""
    if options is not None and not isinstance(options, Mapping):
        raise InvalidArgumentError(f"storage_options must be a dict, not {type(options).__name__}.")
    if isinstance(path, str) and _URL.match(path) and not os.path.exists(path):
        find = hub.locate if path.startswith(hub.SCHEME) else remote.locate
        return find(path, dict(options or {}))
    if options:
        raise InvalidArgumentError(f"storage_options is for URLs, and {quoted(path)} is not one.")
    if hasattr(path, "read") and not isinstance(path, os.PathLike):
        return file_object.locate(path)
    return local.locate(path)
