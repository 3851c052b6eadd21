"""Files on a web server, read by byte ranges straight into their buffers.

No byte of a reply is used before its headers show that it is the range that was asked for, of the
version that was opened.
"""

from __future__ import annotations

import html
import re
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import urljoin, urlsplit

from storage_core._base.sizes import MIB
from storage_core._checkpoint.sources import web_options
from storage_core._checkpoint.sources.base import (
    MOST_REQUESTS,
    Folder,
    Source,
    as_os_error,
    import_extra,
    without_secrets,
)
from storage_core._checkpoint.sources.urls import DOWNLOAD_FIRST, UrlFolder
from storage_core.errors import FileFormatError, InvalidArgumentError

if TYPE_CHECKING:
    from http.client import HTTPResponse

_RANGE = re.compile(r"bytes[ =](\d{1,20})-(\d{1,20})/(\d{1,20})", re.ASCII | re.IGNORECASE)
_LINK = re.compile(r"""<a\s(?:[^<>]*?\s)?href=["']([^"'<>?#]+)""", re.IGNORECASE)
_MOST_LISTING_BYTES = 16 * MIB
_AT_ONCE_SECONDS = 10


def locate(url: str, options: dict[str, Any]) -> tuple[Folder, str | None]:
    path, mark, query = url.partition("#")[0].partition("?")
    try:
        parts = urlsplit(path)
        is_valid = parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise InvalidArgumentError(
            "The URL has no valid host and port. In a password, quote any of / ? # [ ]."
        )
    server = Server(web_options.parse(options, parts.scheme))
    path += "" if parts.path else "/"
    return UrlFolder.around(server, path, mark + query, path, path.endswith("/"), is_web=True)


class Server:
    def __init__(self, options: web_options.WebOptions, *, keeps_redirects: bool = False) -> None:
        import_extra("urllib3", "remote", "Loading from a URL")
        client = import_extra(f"{__package__}.client", "remote", "Loading from a URL")
        self.client, self.retrying = client.Client(options, keeps_redirects), client.retrying

    def list(self, url: str) -> list[str]:
        """Return the links on a folder's page that lead to what lies directly in it."""

        def read_page() -> bytes:
            with self.client.get(url, {}) as reply:
                page: bytes = reply.read(_MOST_LISTING_BYTES + 1)
                if len(page) > _MOST_LISTING_BYTES:
                    raise OSError("the folder's page is larger than 16 MiB. Name the file.")
                if reply.length:
                    raise ConnectionError("the server hung up before the end of its reply")
                return page

        folder = without_secrets(url)
        links = _LINK.findall(self.retrying(read_page).decode(errors="replace"))
        found = {urljoin(folder, html.unescape(link)).rstrip("/") for link in links}
        return [link for link in found if link.rpartition("/")[0] + "/" == folder]

    def open(self, url: str, name: str) -> Source:
        return WebFile(self, url, name)


class _Version(NamedTuple):
    size: int
    etag: str | None
    modified: str | None  # Only where there is no strong ETag, since mirrors differ in it.


class _Part(NamedTuple):
    """What a reply says that it holds."""

    start: int
    end: int
    version: _Version


@contextmanager
def unless_refused() -> Iterator[None]:
    """End the block quietly if it is refused at once, for a caller that has another way to read.

    A failure that has been retried for long is raised, since the other way would wait again.
    """
    began = time.monotonic()
    try:
        yield
    except OSError:
        if time.monotonic() - began > _AT_ONCE_SECONDS:
            raise


class WebFile(Source):
    """A file at a URL.

    Attributes:
        is_atomic: Whether the server never writes a file in place, so that the headers of a reply
            vouch for all of its bytes.
    """

    request_bytes = MIB
    threads = MOST_REQUESTS
    is_remote = True
    is_atomic = False

    def __init__(self, server: Server, url: str, name: str) -> None:
        self.name, self.stem = name, PurePosixPath(name).stem
        self._server, self._url = server, url
        try:
            self._version = self._current_version()
        except BaseException:
            self.close()
            raise
        self.size, etag = self._version.size, self._version.etag
        self._condition = {"If-Match": etag} if etag and etag.startswith('"') else {}

    def address(self) -> str:
        """Return the URL for the next request."""
        return self._url

    def read_into(self, buffers: list[memoryview], position: int) -> None:
        unfilled, end = deque(buffers), position + sum(map(len, buffers))

        def read_some() -> None:
            nonlocal position
            if not unfilled:  # The last attempt failed after its last byte.
                return
            headers = {"Range": f"bytes={position}-{end - 1}", **self._condition}
            with self._server.client.get(self.address(), headers) as reply:
                part = self._checked_part(reply, position)
                while position < min(end, part.end):
                    count = reply.readinto(unfilled[0][: part.end - position])
                    if not count:
                        raise ConnectionError("the server hung up before the end of its reply")
                    position += count
                    if rest := unfilled.popleft()[count:]:
                        unfilled.appendleft(rest)
                if position == part.end and reply.read(1):
                    raise OSError("the server sent more bytes than its Content-Range says")

        with as_os_error(self.name):
            while unfilled:  # A server may send less than it was asked for.
                self._server.retrying(read_some, lambda: position)

    def require_unchanged(self) -> None:
        if not self.is_atomic and self._current_version() != self._version:
            raise self.changed()

    def changed(self, how: str = "changed") -> FileFormatError:
        return FileFormatError(
            f"{super().changed(how)} If mirrors with different ETags serve this URL, name one."
        )

    def close(self) -> None:
        self._server.client.close()

    def _checked_part(self, reply: HTTPResponse, position: int) -> _Part:
        if reply.status in (412, 416) or (part := _part_of(reply)).version != self._version:
            raise self.changed()
        if part.start != position:
            raise OSError(
                f"the server sent the bytes from {part.start} on, not from {position}, so it may "
                f"not serve ranges. {DOWNLOAD_FIRST}"
            )
        return part

    def _current_version(self) -> _Version:
        def ask() -> _Version:
            # Not HEAD, for which a signed URL is not valid.
            with self._server.client.get(self.address(), {"Range": "bytes=0-0"}) as reply:
                if reply.status == 416:
                    return _Version(0, None, None)
                version = _part_of(reply).version
                reply.read(2)
                return version

        with as_os_error(self.name):
            version: _Version = self._server.retrying(ask)
        return version


def _part_of(reply: HTTPResponse) -> _Part:
    headers = reply.headers
    if (headers["Content-Encoding"] or "identity").lower() != "identity":
        raise OSError(f"the server compresses the file, though asked not to. {DOWNLOAD_FIRST}")
    if found := _RANGE.fullmatch(headers.get("Content-Range", "").strip()):
        start, end, size = int(found[1]), int(found[2]) + 1, int(found[3])
        if not start < end <= size or reply.length not in (None, end - start):
            raise OSError(f"the server's Content-Range does not fit its reply. {DOWNLOAD_FIRST}")
    elif reply.status == 200 and reply.length is not None:
        start, end, size = 0, reply.length, reply.length
    else:
        raise OSError(f"the server gives no size. {DOWNLOAD_FIRST}")
    etag = headers["ETag"]
    is_strong = etag and not etag.startswith("W/")
    return _Part(start, end, _Version(size, etag, None if is_strong else headers["Last-Modified"]))
