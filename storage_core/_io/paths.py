"""Which file a user's path means, and which shards an index may name."""

from __future__ import annotations

import os
import re
from pathlib import Path, PureWindowsPath
from typing import TypeAlias

from storage_core._io.text import is_text, printable, quoted
from storage_core.errors import FileFormatError, InvalidArgumentError

PathLike: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]

_SUFFIXES = (".safetensors.index.json", ".safetensors")
_ONE_OF_SEVERAL = re.compile(r"-\d+-of-(?!0*1\.)\d+\.")


def as_path(path: PathLike) -> Path:
    """Expand `~`, but follow no link: shards lie beside the link to an index, not its target."""
    text = os.fsdecode(path) if isinstance(path, str | bytes | os.PathLike) else ""
    if not text or "\0" in text:
        raise InvalidArgumentError(f"path must name a file, as a str or Path, not {quoted(path)}.")
    return Path(os.path.expanduser(text))


def is_index(path: Path) -> bool:
    return path.suffix.lower() == ".json"


def choose(folder: Path) -> Path:
    """Return a folder's index or else its safetensors file. Of several, `model` is the one."""
    names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    for suffix in _SUFFIXES:
        found = [name for name in names if name.lower().endswith(suffix)]
        found = [name for name in found if name.lower() == f"model{suffix}"] or found
        if suffix == ".safetensors" and found and all(map(_ONE_OF_SEVERAL.search, found)):
            raise FileFormatError(
                f"the folder holds the shards {quoted(found)}, but their index is missing. "
                "Download it, or name one shard to load that alone."
            )
        if len(found) > 1:
            raise FileFormatError(
                f"the folder holds several checkpoints: {quoted(found)}. Name the one to load."
            )
        if found:
            return folder / found[0]
    raise FileFormatError(
        f"the folder holds no *.safetensors or *.safetensors.index.json, only {quoted(names)}."
    )


def check_shard(index: Path, name: object) -> None:
    """Require that a shard's name stays in the folder, though a link there need not."""
    if not isinstance(name, str) or not is_text(name) or not name or "\0" in name:
        raise FileFormatError(f"the shard {quoted(name)} is not a file name.")
    # Windows has every way out that other systems have, and more.
    strictest = PureWindowsPath(name)
    if strictest.anchor or ".." in strictest.parts:
        raise FileFormatError(
            f"the shard name {quoted(name)} leaves the folder. An index may name nothing outside "
            f"{printable(index.parent)}."
        )
