"""Zip archives, as torch and NumPy write them. `zipfile` lists the members and inflates them.

A member that is not compressed is a range of the archive, and is read like any other.
"""

from __future__ import annotations

import copy
import os
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from mmap import mmap
from typing import Any

from storage_core._checkpoint import workers
from storage_core._checkpoint.sources.base import Source
from storage_core._checkpoint.sources.cursor import truncated
from storage_core._checkpoint.text import printable, quoted
from storage_core.errors import FileFormatError

MAGIC = (b"PK\x03\x04", b"PK\x05\x06")

# The list of members. That is room for 150,000 as torch names them, and each takes 500 bytes.
_MOST_DIRECTORY_BYTES = 12 * 2**20
_MOST_INFLATION = 1032  # Deflate can do no better.
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_INFLATE_BYTES = 2**20
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, struct.error)


class Archive:
    """A zip file's members by name, which fit in it and can be read."""

    def __init__(self, source: Source) -> None:
        self.source = source
        try:
            infos = zipfile.ZipFile(_AsFile(source)).infolist()
        except FileFormatError:
            raise
        except _DAMAGE as error:
            if isinstance(error.__context__, OSError):  # `zipfile` blames the file for those too.
                raise error.__context__ from error.__context__.__cause__
            raise FileFormatError(
                f"this zip archive is truncated or damaged ({printable(error)[:200]}). "
                "Download or copy it again."
            ) from None
        listed = [info for info in infos if not info.filename.endswith("/")]
        self.members = {info.filename: info for info in listed}
        if len(self.members) < len(listed):
            raise FileFormatError("the zip archive has duplicate names.")
        if sum(info.compress_size for info in listed) > source.size:
            raise FileFormatError("the members of the zip archive overlap, or it is truncated.")

    def open_all(self, names: list[str], *, checked: bool) -> list[tuple[Source, int]]:
        """Return a source for each member, and where it begins there.

        If `checked`, a member that is read from its first byte to its last must match its CRC.
        """
        return for_each(self.source, names, lambda name: self.open(name, checked=checked))

    def open(self, name: str, *, checked: bool) -> tuple[Source, int]:
        info = self.members[name]
        is_stored = info.compress_type == zipfile.ZIP_STORED
        if info.flag_bits & 1 or not (is_stored or info.compress_type == zipfile.ZIP_DEFLATED):
            raise FileFormatError(
                f"the member {quoted(name)} is encrypted, or compressed by another method than "
                "deflate. Save it again."
            )
        most = info.compress_size * (1 if is_stored else _MOST_INFLATION)
        if info.file_size > most or (is_stored and info.file_size < most):
            raise FileFormatError(
                f"the member {quoted(name)} claims {info.file_size} bytes, which its "
                f"{info.compress_size} cannot give."
            )
        header = self.source.read(max(info.header_offset, 0), _LOCAL_HEADER.size)
        magic, *lengths = _LOCAL_HEADER.unpack(header.ljust(_LOCAL_HEADER.size))
        if magic != MAGIC[0] or info.header_offset < 0:
            raise FileFormatError(f"the member {quoted(name)} is not where the archive lists it.")
        start = info.header_offset + _LOCAL_HEADER.size + sum(lengths)
        if (end := start + info.compress_size) > self.source.size:
            raise FileFormatError(f"at member {quoted(name)}, {truncated(self.source.size, end)}")
        if not is_stored:
            return _Deflated(self.source, info, start), 0
        return (_Checked(self.source, info, start), 0) if checked else (self.source, start)


def for_each(source: Source, items: list[Any], read: Callable[[Any], Any]) -> list[Any]:
    """Call `read`, which makes a small request of `source`, on threads if each takes long."""
    results: dict[int, Any] = {}
    threads = min(workers.thread_limit(source.threads), source.threads) if source.is_remote else 1
    workers.share(enumerate(items), lambda job: [{job[0]: read(job[1])}], results.update, threads)
    return [results[number] for number in range(len(items))]


class _AsFile:
    """The methods that `zipfile` needs, over a source."""

    def __init__(self, source: Source) -> None:
        self._source, self._position = source, 0

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._source.size)[whence], 0)
        return self._position

    def read(self, most: int = -1) -> bytes:
        most = self._source.size - self._position if most < 0 else most
        if most > _MOST_DIRECTORY_BYTES:  # No other read is this long.
            raise FileFormatError("the zip archive has too many members: their list passes 12 MiB.")
        data = self._source.read(self._position, most)
        self._position += len(data)
        return data


class _Member(Source):
    is_sequential = True

    def __init__(self, archive: Source, info: zipfile.ZipInfo, start: int) -> None:
        self._archive, self._info, self._start = archive, info, start
        self.name, self.size = archive.name, info.file_size
        self.request_bytes, self.threads = archive.request_bytes, archive.threads
        self.is_remote = archive.is_remote

    def _damaged(self, cause: object) -> FileFormatError:
        return FileFormatError(
            f"{printable(self.name)}: the member {quoted(self._info.filename)} is damaged: "
            f"{printable(cause)[:200]}. Download or copy the file again."
        )


class _Checked(_Member):
    """A member that is not compressed. A reader that passes over all of it checks its CRC."""

    # A reader may start this far in, after a header, and still check it all.
    _MOST_SKIPPED = 2**16

    _crc: int | None = None
    _reached = 0

    @contextmanager
    def reader(self) -> Iterator[Source]:
        reader = copy.copy(self)
        reader._crc = 0
        yield reader

    def read_into(self, buffers: list[memoryview], position: int) -> None:
        if self._crc is not None and not self._reached and 0 < position <= self._MOST_SKIPPED:
            buffers, position = [memoryview(bytearray(position)), *buffers], 0
        self._archive.read_into(buffers.copy(), self._start + position)
        if self._crc is not None and position == self._reached:
            for buffer in buffers:
                self._crc = zlib.crc32(buffer, self._crc)
                self._reached += len(buffer)
            if self._reached == self.size and self._crc != self._info.CRC:
                raise self._damaged("its CRC is wrong")

    def mapping(self) -> tuple[mmap, int] | None:
        found = self._archive.mapping()
        return found and (found[0], found[1] + self._start)


class _Deflated(_Member):
    """A compressed member. To reach a byte, a reader inflates all that come before it."""

    _stream: zipfile.ZipExtFile | None = None

    @contextmanager
    def reader(self) -> Iterator[Source]:
        reader, roomy = copy.copy(self), copy.copy(self._info)
        # `zipfile` stops at the stated size. With room for one more byte, we see any excess.
        roomy.file_size += 1
        # Those that `ZipFile.open` makes would share one position, and take turns.
        file: Any = _AsFile(self._archive)
        file.seek(self._start)
        reader._stream = zipfile.ZipExtFile(file, "r", roomy)
        with reader._stream:
            yield reader

    def read_into(self, buffers: list[memoryview], position: int) -> None:
        if (stream := self._stream) is None:
            with self.reader() as reader:
                reader.read_into(buffers, position)
            return
        with self._blaming():
            if position < stream.tell():
                stream.seek(0)
            while (skipped := position - stream.tell()) > 0:
                _inflate(stream, min(skipped, _INFLATE_BYTES))
            for buffer in buffers:
                for offset in range(0, len(buffer), _INFLATE_BYTES):
                    part = buffer[offset : offset + _INFLATE_BYTES]
                    part[:] = _inflate(stream, len(part))
            if stream.tell() == self.size and stream.read(1):
                raise zipfile.BadZipFile(f"it inflates past its stated {self.size} bytes")

    @contextmanager
    def _blaming(self) -> Iterator[None]:
        try:
            yield
        except FileFormatError:
            raise
        except _DAMAGE as error:
            cause = "it fails its CRC, or inflates past its size" if "CRC" in str(error) else error
            raise self._damaged(cause) from None


def _inflate(stream: zipfile.ZipExtFile, count: int) -> bytes:
    if len(data := stream.read(count)) < count:
        raise EOFError("it ends before its stated size")
    return data
