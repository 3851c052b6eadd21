"""Opens the files of a checkpoint, and finds the wanted tensors in them.

Each file stays open from its header to its last byte, so one that is replaced meanwhile, as by a
save, is still read whole. One that is overwritten in place is caught by `require_unchanged`.
"""

from __future__ import annotations

import difflib
import errno
import functools
import os
import stat
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from storage_core._io import header, paths
from storage_core._io.header import Entry
from storage_core._io.sniff import SAMPLE_BYTES, refuse_other_formats
from storage_core._io.text import MOST_JSON_BYTES, parse_object, printable, quoted
from storage_core.errors import FileFormatError, InvalidArgumentError

# Looking for a near miss takes a tenth of a millisecond for each name.
_MOST_CANDIDATES = 2000
# Files are stamped by a clock that ticks at least this often, in seconds.
_TICK = 0.01


class File:
    """A regular file, open until `stack` closes, that any number of threads may read at once."""

    def __init__(self, path: Path, stack: ExitStack) -> None:
        self.path = path
        # Without O_NONBLOCK, opening a named pipe waits for a writer.
        self.descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        stack.callback(os.close, self.descriptor)
        status = os.fstat(self.descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise FileFormatError("this is not a regular file. Save the data to one first.")
        self.size, self._modified = status.st_size, status.st_mtime_ns
        # A second write within the tick of the last would leave the same stamp, so read after it.
        if 0 <= (age := time.time() - status.st_mtime) < _TICK:
            time.sleep(_TICK - age)

    def require_unchanged(self) -> None:
        """Raise if the file was written since it was opened, as what was read may be a mixture."""
        status = os.fstat(self.descriptor)
        if (status.st_size, status.st_mtime_ns) != (self.size, self._modified):
            raise FileFormatError(
                f"{printable(self.path)}: the file was changed while it was being read. "
                "Load it again once it is complete."
            )

    def read(self, position: int, most: int) -> bytes:
        return os.pread(self.descriptor, most, position)

    def read_into(self, buffers: list[memoryview], position: int) -> None:
        """Fill the buffers, none of them empty, with consecutive bytes."""
        while buffers:
            count = os.preadv(self.descriptor, buffers, position)
            if not count:
                raise FileFormatError(
                    f"{printable(self.path)}: the file was truncated while it was being read. "
                    "Load it again once it is complete."
                )
            position += count
            while buffers and count >= len(buffers[0]):
                count -= len(buffers.pop(0))
            if count:
                buffers[0] = buffers[0][count:]


class Stored(NamedTuple):
    """A tensor, and the file that it is in."""

    file: File
    entry: Entry


@contextmanager
def open_checkpoint(
    path: paths.PathLike, names: Iterable[str] | None = None
) -> Iterator[list[Stored]]:
    """Give the named tensors in that order or, with None, all in the order of their listing."""
    location, wanted = paths.as_path(path), _as_names(names)
    with ExitStack() as stack:
        rival = None
        if location.is_dir():
            with _blaming(location):
                location, rival = paths.choose(location), location / "model.safetensors"
        if paths.is_index(location):
            yield _from_index(location, wanted, stack, rival)
        else:
            tensors = _from_file(location, stack)
            yield [tensors[name] for name in _select(wanted, tensors, location)]


def _from_file(path: Path, stack: ExitStack) -> dict[str, Stored]:
    with _blaming(path):
        file = File(path, stack)
        entries = header.parse(file.read, file.size)
    return {name: Stored(file, entry) for name, entry in entries.items()}


def _from_index(
    index: Path, wanted: list[str] | None, stack: ExitStack, rival: Path | None
) -> list[Stored]:
    """Open the shards of an index. `rival` is a file that the user may have meant instead."""
    with _blaming(index):
        homes = _weight_map(File(index, stack))
        listed = (index.parent / shard for shard in homes.values())
        if rival is not None and rival.exists() and rival not in listed:
            raise FileFormatError(
                f"the folder holds several checkpoints: this index, and {rival.name}, which it "
                "does not list. Name the one to load."
            )
    shards: dict[Path, dict[str, Stored]] = {}
    locate = functools.cache(index.parent.joinpath)
    found = []
    for name in _select(wanted, homes, index):
        home = locate(homes[name])
        if home not in shards:
            try:
                shards[home] = _from_file(home, stack)
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG):
                    raise
                raise FileFormatError(
                    f"{printable(index)}: the shard {quoted(home.name)}, which holds tensor "
                    f"{quoted(name)}, is missing. Download it to {printable(home.parent)}."
                ) from error
        if name not in shards[home]:
            raise FileFormatError(
                f"{printable(index)}: tensor {quoted(name)} is missing from its shard "
                f"{quoted(home.name)}. Download the index and the shards of one revision."
            )
        found.append(shards[home][name])
    return found


def _weight_map(index: File) -> dict[str, str]:
    refuse_other_formats(index.read(0, SAMPLE_BYTES))
    if index.size > MOST_JSON_BYTES:
        raise FileFormatError(f"the index is too large: {index.size} bytes, above 100 MB.")
    homes = parse_object(index.read(0, index.size), "index").get("weight_map")
    if not isinstance(homes, dict):
        raise FileFormatError(
            "this JSON has no weight_map, so it is not a *.safetensors.index.json. "
            "Name that file or its folder."
        )
    checked: set[str] = set()
    for shard in homes.values():
        if not isinstance(shard, str) or shard not in checked:
            paths.check_shard(index.path, shard)
            checked.add(shard)
    return homes


def _as_names(names: Iterable[str] | None) -> list[str] | None:
    if names is None:
        return None
    listed = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if not all(isinstance(name, str) for name in listed):
        raise InvalidArgumentError(f"names must be tensor names, not {quoted(names)}.")
    return list(dict.fromkeys(listed))


def _select(wanted: list[str] | None, present: Collection[str], path: Path) -> Iterable[str]:
    for name in wanted or ():
        if name not in present:
            nearest = difflib.get_close_matches(name, list(present)[:_MOST_CANDIDATES], n=1)
            advice = (
                f"Did you mean {quoted(nearest[0])}?" if nearest else "Load to meta to list all."
            )
            raise InvalidArgumentError(f"{printable(path)} has no tensor {quoted(name)}. {advice}")
    return present if wanted is None else wanted


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    """Put the file's name before the cause of a refusal."""
    try:
        yield
    except FileFormatError as error:
        raise FileFormatError(f"{printable(path)}: {error}") from None
