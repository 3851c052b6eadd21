"""Shards: the files of one checkpoint, each opened when a tensor in it is first wanted."""

from __future__ import annotations

import errno
import json
import posixpath
import re
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import PureWindowsPath
from typing import Any

from storage_core._checkpoint import choosing, formats, sources
from storage_core._checkpoint.formats import dcp, dcp_safetensors, parts_index, tree_record, zips
from storage_core._checkpoint.formats.entries import Entry, Header
from storage_core._checkpoint.formats.sniff import SAMPLE_BYTES, refuse_other_formats
from storage_core._checkpoint.sources.base import Source
from storage_core._checkpoint.text import MOST_JSON_BYTES, is_text, parse_object, printable, quoted
from storage_core.errors import FileFormatError, InvalidArgumentError

_JSON = re.compile(rb"(\xef\xbb\xbf)?\s*\{[^\0]*")
_SPLIT = re.compile(r"(?s)(.*-)(\d{5})(-of-\d{5}\.[^.]+)")


class Shards:
    """One file, the files that an index lists, the splits of a GGUF, or the files of many ranks.

    Attributes:
        name: What messages call the checkpoint.
    """

    def __init__(
        self, path: sources.Location, variant: str | None, options: Mapping[str, Any] | None
    ) -> None:
        if variant is not None and not (isinstance(variant, str) and variant):
            raise InvalidArgumentError(
                f"variant must be a name like 'fp16', not {quoted(variant)}."
            )
        self.folder, name = sources.locate(path, options)
        self._lock = threading.RLock()
        self._file_locks: dict[str, threading.RLock] = {}  # Threads open different files at once.
        self._sources: dict[str, Source] = {}
        self._files: _Files | None = _Files(self._sources)
        self._headers: dict[str, Header] = {}
        self._homes: dict[str, str] = {}  # The file of each tensor that is known so far.
        self._unread_splits: list[str] = []
        self._split_count = 1
        self._side_files: dict[str, Any] = {}
        self._metadata_keys: dict[str, set[str]] = {}
        self._is_one_file = self._is_closed = False
        if name is None:
            with _blaming(self.folder.describe()):
                self.folder, choice = choosing.find(self.folder, path, variant, options)
        elif variant is None or choosing.is_variant(name, variant):
            choice = choosing.Choice(name)
        else:
            raise InvalidArgumentError(
                f"variant={quoted(variant)} chooses among a folder's files, and "
                f"{printable(self.folder.describe(name))} is one file. Name its folder."
            )
        self.name = self.folder.describe("" if choice.ranks else choice.name)
        try:
            self._first = self._join(choice.ranks) if choice.ranks else self._begin(*choice[:2])
        except BaseException:
            self.close()
            raise

    def first(self) -> Header:
        """Return the header of the first file."""
        return Header("safetensors", {}) if self._first is None else self._header(self._first)

    def tree(self) -> Callable[[], Any] | None:
        """Return what gives the saved tree, as `Header.tree` does. None if there is none."""
        header = self.first()
        with _blaming(self.name):
            record = header.record()
            tree = None if record is None else tree_record.restore(record, self.names())
        return header.tree if tree is None else lambda: tree

    def names(self) -> Collection[str]:
        """Return the names of all the tensors, in the order of their listing."""
        while self._read_a_split():
            pass
        return self._homes.keys()

    def has(self, name: str) -> bool:
        while name not in self._homes and self._read_a_split():
            pass
        return name in self._homes

    def entry(self, name: str) -> Entry:
        """Describe a tensor for which `has` is true."""
        home = self._homes[name]
        try:
            return (self._headers.get(home) or self._header(home, name)).entries[name]
        except KeyError:
            raise FileFormatError(
                f"{printable(self.name)}: tensor {quoted(name)} is missing from its shard "
                f"{quoted(home)}. Download the index and the shards of one revision."
            ) from None

    def entries(self) -> dict[str, Entry]:
        """Describe all the tensors, in the order of their listing."""
        if self._is_one_file:
            return self.first().entries.copy()
        return {name: self.entry(name) for name in self.names()}

    def metadata_keys(self, tensor: str) -> set[str]:
        """Return the keys of the metadata in a tensor's file."""
        home = self._homes[tensor]
        if home not in self._metadata_keys:
            self._metadata_keys[home] = set(self._header(home).metadata())
        return self._metadata_keys[home]

    def config(self) -> Any:
        """Return what the `config.json` beside the checkpoint holds, or None without one."""
        return self._side_file("config.json")

    def left_out(self, names: list[str], tensor: str) -> str | None:
        """Return one of `names` that was saved with `tensor`, though `has` is false of it.

        It is in a shard and not in the index, or in the index of a shard that was opened alone.
        """
        home = self._homes[tensor]
        saved: Any = self._header(home).entries
        if self._is_one_file and (index := choosing.index_of(home)):
            listing = self._side_file(index)
            saved = listing.get("weight_map") if isinstance(listing, dict) else None
        return next((name for name in names if isinstance(saved, dict) and name in saved), None)

    def require_unchanged(self, names: Collection[str]) -> None:
        """Raise if the file of any of these tensors was written since it was opened."""
        homes = self._sources if self._is_one_file else set(map(self._homes.__getitem__, names))
        for home in list(homes):
            self._sources[home].require_unchanged()

    def keep_open(self) -> object:
        """Return something that keeps the files open while it lives, even after `close`."""
        return self._files

    def close(self) -> None:
        self._is_closed, self._files = True, None

    def _begin(self, name: str, rival: str | None) -> str | None:
        """Read the file that the user named, and return the name of the first shard."""
        with _blaming(self.name):
            source = self._sources[name] = self.folder.open(name)
            sample = source.read(0, SAMPLE_BYTES)
            if dcp.SIGN.match(sample):
                header = dcp.parse(source, lambda file: self._opened(self._beside(file)))
                return self._take_all(name, header)
            is_json = _JSON.fullmatch(sample) or name.lower().endswith(".json")
            if is_json and not formats.is_known(sample):
                index = _index(source, sample)
                if rival and index.get(choosing.SUPERSEDED) == rival:
                    self.name = self.folder.describe(rival)
                    self._sources.pop(name).close()
                    return self._begin(rival, None)
                self._homes = {} if parts_index.KEY in index else _weight_map(index)
                if rival and rival not in self._homes.values() and not self.folder.is_dead(rival):
                    raise FileFormatError(
                        f"the folder holds several checkpoints: this index, and {rival}, which it "
                        "does not list. Name the one to load."
                    )
                if parts_index.KEY in index:
                    header = parts_index.parse(
                        source, index, lambda f: self._header(self._beside(f))
                    )
                    return self._take_all(name, header)
                return min(self._homes.values(), default=None)
            header = self._headers[name] = formats.parse(source, sample)
            if header.split[1] == 1:
                return self._take_all(name, header)
            self._unread_splits = _split_names(name, *header.split)
            self._split_count = header.split[1]
            return self._unread_splits[0]

    def _join(self, ranks: tuple[str, ...]) -> str:
        with self._opened(ranks[0]) as first:
            pass
        headers = dict(zip(ranks, zips.for_each(first, list(ranks), self._header), strict=True))
        with _blaming(self.name):
            return self._take_all(ranks[0], dcp_safetensors.join(headers))

    def _take_all(self, name: str, header: Header) -> str:
        """Have one header describe all the tensors, though their pieces may lie in other files."""
        self._headers[name], self._is_one_file = header, True
        self._homes = dict.fromkeys(header.entries, name)
        return name

    def _header(self, name: str, tensor: str | None = None) -> Header:
        with self._file_locks.setdefault(name, threading.RLock()):
            if name not in self._headers:
                with self._opened(name, tensor) as source:
                    self._headers[name] = formats.parse(source, source.read(0, SAMPLE_BYTES))
            return self._headers[name]

    def _beside(self, name: str) -> str:
        with _blaming(self.name):
            return _checked_shard(name)

    @contextmanager
    def _opened(self, name: str, tensor: str | None = None) -> Iterator[Source]:
        """Give a file that stays open with the checkpoint, and blame it for any refusal."""
        with _blaming(self.folder.describe(name)):
            with self._file_locks.setdefault(name, threading.RLock()):
                if self._is_closed:
                    raise InvalidArgumentError(
                        f"The checkpoint {printable(self.name)} is closed. Open it again."
                    )
                source = self._open_shard(name, tensor)
            yield source

    def _open_shard(self, name: str, tensor: str | None) -> Source:
        try:
            if name not in self._sources:
                self._sources[name] = self.folder.open(name)
        except OSError as error:
            is_missing = isinstance(
                error, FileNotFoundError | NotADirectoryError | IsADirectoryError
            )
            if not is_missing and error.errno != errno.ENAMETOOLONG:
                raise
            holding = "" if tensor is None else f", which holds tensor {quoted(tensor)},"
            raise _Blamed(
                f"{printable(self.name)}: the shard {quoted(name)}{holding} is missing. "
                f"Download it to {printable(self.folder.describe())}."
            ) from error
        return self._sources[name]

    def _side_file(self, name: str) -> Any:
        if self._first == "":  # An open file has no folder.
            return None
        with self._lock, _blaming(self.folder.describe(name)):
            if name not in self._side_files:
                try:
                    with closing(self.folder.open(name)) as source:
                        # Configurations hold NaN and Infinity, which `parse_object` refuses.
                        self._side_files[name] = json.loads(source.read(0, MOST_JSON_BYTES))
                except (FileNotFoundError, PermissionError):  # A bucket may answer either.
                    self._side_files[name] = None
                except (json.JSONDecodeError, UnicodeError, RecursionError) as error:
                    raise FileFormatError(f"it is not JSON: {printable(error)[:200]}") from None
            return self._side_files[name]

    def _read_a_split(self) -> bool:
        """Learn the tensors of the next split, and say whether there was one."""
        with self._lock:
            if not self._unread_splits:
                return False
            name = self._unread_splits[0]
            header = self._header(name)
            with _blaming(self.folder.describe(name)):
                count = self._split_count
                if header.split != (count - len(self._unread_splits), count):
                    raise FileFormatError(f"it is not that split of {printable(self.name)}.")
                if twice := self._homes.keys() & header.entries.keys():
                    raise FileFormatError(f"tensor {quoted(min(twice))} is in two splits.")
            self._homes |= dict.fromkeys(header.entries, name)
            del self._unread_splits[0]
            return True


class _Files:
    """Closes the sources when the last of the checkpoint and its lazy tensors lets go."""

    def __init__(self, sources: dict[str, Source]) -> None:
        weakref.finalize(self, _close_all, sources).atexit = False


def _close_all(sources: dict[str, Source]) -> None:
    with ExitStack() as stack:
        for source in sources.values():
            stack.callback(source.close)


def _split_names(name: str, number: int, count: int) -> list[str]:
    parts = _SPLIT.fullmatch(name)
    is_named = parts and parts[3].startswith(f"-of-{count:05}.") and int(parts[2]) == number + 1
    if parts is None or not is_named or number >= count:
        raise FileFormatError(
            f"this is split {number + 1} of {count}, and the others can be found only from a path "
            f"that ends in -{number + 1:05}-of-{count:05}.gguf."
        )
    return [f"{parts[1]}{each:05}{parts[3]}" for each in range(1, count + 1)]


def _index(index: Source, sample: bytes) -> dict[str, Any]:
    refuse_other_formats(sample)
    if index.size > MOST_JSON_BYTES:
        raise FileFormatError(f"the index is too large: {index.size} bytes, above 100 MB.")
    return parse_object(index.read(0, index.size), "index")


def _weight_map(index: dict[str, Any]) -> dict[str, str]:
    homes = index.get("weight_map")
    if not isinstance(homes, dict):
        raise FileFormatError(
            "this JSON has no weight_map, so it is not the index of a checkpoint. "
            "Name that file or its folder."
        )
    checked: dict[str, str] = {}
    for tensor, shard in homes.items():
        if not isinstance(shard, str) or shard not in checked:
            checked[shard] = _checked_shard(shard)
        homes[tensor] = checked[shard]
    return homes


def _checked_shard(name: object) -> str:
    """Require that a shard's name stays in the folder, though a link there need not."""
    if not isinstance(name, str) or not is_text(name) or not name or "\0" in name:
        raise FileFormatError(f"the shard {quoted(name)} is not a file name.")
    # Windows has every way out that other systems have, and more.
    strictest = PureWindowsPath(name)
    if strictest.anchor or ".." in strictest.parts:
        raise FileFormatError(
            f"the shard name {quoted(name)} leaves the folder. An index may name nothing outside "
            "its own."
        )
    return posixpath.normpath(name)


class _Blamed(FileFormatError):
    """A refusal that already names the right file."""


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    """Put the file's name before the cause of a refusal, once."""
    try:
        yield
    except _Blamed as error:
        raise FileFormatError(*error.args) from error.__cause__
    except FileFormatError as error:
        prefix = f"{printable(name)}: "
        raise FileFormatError(prefix + str(error).replace(prefix, "")) from None
