"""Reads a header of unknown length from the front of a source, with few requests."""

from __future__ import annotations

from storage_core._checkpoint.sources.base import Source
from storage_core.errors import FileFormatError

MOST_HEADER_BYTES = 100_000_000
_LEAST_AHEAD, _MOST_AHEAD = 16 * 1024, 512 * 1024


def truncated(size: int, needed: object) -> str:
    return (
        f"the file is truncated: it has {size} bytes and needs {needed}. Download or copy it again."
    )


class Cursor:
    """A position in a source. A read gives all that was asked for, or raises.

    Attributes:
        data: The source's first bytes, at least up to the position.
    """

    def __init__(self, source: Source) -> None:
        self._source = source
        self.data = bytearray()
        self.position = 0

    def need(self, end: int) -> None:
        """Make `data` reach byte `end`."""
        have = len(self.data)
        if end <= have:
            return
        if end > self._source.size:
            raise FileFormatError(truncated(self._source.size, f"{end} or more for its header"))
        if end > MOST_HEADER_BYTES:
            raise FileFormatError("the header is too large: the limit is 100 MB.")
        ahead = min(max(have, _LEAST_AHEAD), _MOST_AHEAD)
        self.data += self._source.read(have, max(end - have, ahead))

    def read(self, count: int) -> bytes:
        start, end = self.position, self.position + count
        self.need(end)
        self.position = end
        return bytes(self.data[start:end])

    def readline(self) -> bytes:
        searched = self.position
        while (end := self.data.find(b"\n", searched)) < 0:
            searched = len(self.data)
            self.need(searched + 1)
        return self.read(end + 1 - self.position)
