"""Zip archives, as torch and NumPy write them. `zipfile` lists the members and inflates them.

A member that is not compressed is a range of the archive, and is read like any other. Once all
of a member has been read, it must match its CRC.
"""

from __future__ import annotations

import copy
import functools
import os
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from storage_core._checkpoint import workers
from storage_core._checkpoint.formats.checksums import Checked, Range, Wrapper
from storage_core._checkpoint.sources.base import Source
from storage_core._checkpoint.sources.cursor import truncated
from storage_core._checkpoint.sources.local import LocalFile, QuietFile
from storage_core._checkpoint.text import printable, quoted
from storage_core.errors import FileFormatError

MAGIC = (b"PK\x03\x04", b"PK\x05\x06")

# The list of members. That is room for 150,000 as torch names them, and each takes 500 bytes.
_MOST_DIRECTORY_BYTES = 12 * 2**20
_MOST_INFLATION = 1032  # Deflate can do no better.
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_END_BYTES = 22
_IS_UTF8 = 0x800
_INFLATE_BYTES = 2**20
_MOST_PASSES = 3
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, struct.error)
SEVERAL = (
    "the file holds more than one checkpoint, as after several calls of torch.save or numpy.savez "
    "on one open file, or has other data around it. Save each to a file of its own."
)


class Archive:
    """A zip file's members by name, which fit in it and can be read."""

    def __init__(self, source: Source) -> None:
        self.source, self._checked, file = source, Checked(source), _AsFile(source)
        try:
            listing = zipfile.ZipFile(file)
        except FileFormatError:
            raise
        except _DAMAGE as error:
            if isinstance(error.__context__, OSError):  # `zipfile` blames the file for those too.
                raise error.__context__ from error.__context__.__cause__
            # The end is there, so this may be a newer `zipfile` that refuses a second archive.
            other = f" If that changes nothing, {SEVERAL}" if MAGIC[1] in file.tail else ""
            raise FileFormatError(
                f"this zip archive is truncated or damaged ({printable(error)[:200]}). "
                f"Download or copy it again.{other}"
            ) from None
        infos = listing.infolist()
        # `zipfile` lists the last archive of a file, and passes over whatever lies around it.
        after = file.tail[file.tail.rfind(MAGIC[1]) + _END_BYTES + len(listing.comment) :]
        first = min([info.header_offset for info in infos], default=listing.start_dir)
        if first > 0 or not is_padding(after):
            raise FileFormatError(SEVERAL)
        listed = [info for info in infos if info.file_size or not info.filename.endswith("/")]
        self.members = {info.filename: info for info in listed}
        if len(self.members) < len(listed):
            raise FileFormatError("the zip archive has duplicate names.")
        if sum(info.compress_size for info in listed) > source.size:
            raise FileFormatError("the members of the zip archive overlap, or it is truncated.")

    def open_all(self, names: list[str]) -> list[tuple[Source, int]]:
        return for_each(self.source, names, self.open)

    def open(self, name: str) -> tuple[Source, int]:
        """Return a source for a member, and where it begins there. Each is to be opened once."""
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
        spelled = info.orig_filename.encode("utf-8" if info.flag_bits & _IS_UTF8 else "cp437")
        header = self.source.read(max(info.header_offset, 0), _LOCAL_HEADER.size + len(spelled))
        magic, *lengths = _LOCAL_HEADER.unpack_from(header.ljust(_LOCAL_HEADER.size))
        if magic != MAGIC[0] or info.header_offset < 0:
            raise FileFormatError(f"the member {quoted(name)} is not where the archive lists it.")
        start = info.header_offset + _LOCAL_HEADER.size + sum(lengths)
        if (end := start + info.compress_size) > self.source.size:
            raise FileFormatError(f"at member {quoted(name)}, {truncated(self.source.size, end)}")
        if lengths[0] != len(spelled) or header[_LOCAL_HEADER.size :] != spelled:
            raise _damaged(self.source.name, info, "its own header gives it another name")
        if not is_stored:
            return _Deflated(self.source, info, start), 0
        if not (info.CRC and info.file_size):  # torch can be told to write no CRCs.
            return self.source, start
        damaged = functools.partial(_damaged, self.source.name, info, "its CRC is wrong")
        self._checked.expect(Range(start, end, info.CRC, damaged))
        return self._checked, start


def is_padding(data: bytes) -> bool:
    return not data.strip(b"\0\r\n")


def for_each(source: Source, items: list[Any], read: Callable[[Any], Any]) -> list[Any]:
    """Call `read`, which makes a small request of `source`, on threads if each takes long."""
    results: dict[int, Any] = {}
    threads = min(workers.thread_limit(source.threads), source.threads) if source.is_remote else 1
    workers.share(enumerate(items), lambda job: [{job[0]: read(job[1])}], results.update, threads)
    return [results[number] for number in range(len(items))]


class _AsFile:
    """The methods that `zipfile` needs, over a source.

    Attributes:
        tail: The longest end of the source that has been read.
    """

    def __init__(self, source: Source) -> None:
        self._source, self._position = source, 0
        self.tail = b""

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
        if self._position == self._source.size and len(data) > len(self.tail):
            self.tail = data
        return data


def _damaged(archive: str, info: zipfile.ZipInfo, cause: object) -> FileFormatError:
    return FileFormatError(
        f"{printable(archive)}: the member {quoted(info.filename)} is damaged: "
        f"{printable(cause)[:200]}. Download or copy the file again."
    )


class _Deflated(Wrapper):
    """A compressed member. To reach a byte, a reader inflates all that come before it.

    Each chunk of a lazy, transposed tensor needs a pass over all of it. So after a few passes, it
    is inflated once more, into a temporary file.
    """

    is_sequential = True
    _stream: zipfile.ZipExtFile | None = None

    def __init__(self, archive: Source, info: zipfile.ZipInfo, start: int) -> None:
        super().__init__(archive, start, info.file_size)
        self._info = info
        self._paused: list[zipfile.ZipExtFile] = []  # A lazy tensor is read a chunk at a time.
        self._inflated = 0
        self._spool: Source | None = None

    def mapping(self) -> None:
        return None

    @contextmanager
    def reader(self) -> Iterator[Source]:
        if self._inflated > _MOST_PASSES * max(self.size, _INFLATE_BYTES):
            with suppress(OSError):  # With no room on the disk, it is only slower.
                self._spool = self._spooled()
            self._inflated = 0
        with nullcontext(self._spool) if self._spool else self._inflating() as reader:
            yield reader

    def _spooled(self) -> Source:
        with tempfile.TemporaryFile() as file, self._inflating() as reader:
            for position in range(0, self.size, _INFLATE_BYTES):
                file.write(reader.read(position, _INFLATE_BYTES))
            file.flush()
            return LocalFile(Path(self.name), QuietFile(os.dup(file.fileno())))

    @contextmanager
    def _inflating(self) -> Iterator[Source]:
        reader = copy.copy(self)
        try:
            stream = self._paused.pop()
        except IndexError:
            # `zipfile` stops at the stated size. With room for one more byte, we see any excess.
            roomy = copy.copy(self._info)
            roomy.file_size += 1
            # Those that `ZipFile.open` makes would share one position, and take turns.
            file: Any = _AsFile(self._inner)
            file.seek(self._start)
            stream = zipfile.ZipExtFile(file, "r", roomy)
        reader._stream, reader._inflated = stream, 0
        yield reader
        self._inflated += reader._inflated
        if _INFLATE_BYTES < stream.tell() < self.size:
            self._paused[:] = [stream]

    def read_into(self, buffers: list[memoryview], position: int) -> None:
        if (stream := self._stream) is None:
            with self.reader() as reader:
                reader.read_into(buffers, position)
            return
        with self._blaming():
            if position < stream.tell():
                stream.seek(0)
            self._inflated += position + sum(map(len, buffers)) - stream.tell()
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
            raise _damaged(self.name, self._info, cause) from None


def _inflate(stream: zipfile.ZipExtFile, count: int) -> bytes:
    if len(data := stream.read(count)) < count:
        raise EOFError("it ends before its stated size")
    return data
