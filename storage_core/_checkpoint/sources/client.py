"""GET requests over urllib3, which keeps the connections and speaks TLS and to proxies.

urllib3 never sees a path or a query, so it can neither respell a signature nor log one. Redirects
and retries are made here, since its own need the URL and end where the body of a reply begins.
"""

from __future__ import annotations

import http.client
import io
import random
import socket
import ssl
import string
import time
import urllib.request
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any, NamedTuple, TypeVar
from urllib.parse import SplitResult, quote, unquote, urlencode, urljoin, urlsplit

import urllib3

from storage_core._base import fork
from storage_core._checkpoint import workers
from storage_core._checkpoint.sources.web_options import WebOptions, basic_auth

T = TypeVar("T")

# No attempt starts later than this after the last progress, so one that stalls ends in a minute.
PATIENCE_SECONDS = 30.0
PAUSES_SECONDS = (0.1, 0.3, 1.0, 2.0, 4.0, 8.0, 12.0)
_POLL_SECONDS = 0.1
_MOST_REDIRECTS = 10
_REDIRECT_SECONDS = 60
_IDLE_CONNECTIONS = 64
_TARGET = ":path"
_CREDENTIALS = ("Authorization", "Cookie", "Host")

_clients: weakref.WeakSet[Client] = weakref.WeakSet()


class StatusError(OSError):
    """A reply that is neither a success nor a redirect."""

    def __init__(self, status: int, retry_after: str | None, detail: str = "") -> None:
        # The server's own phrase might repeat the request.
        answer = f"the server answered {status} {http.client.responses.get(status, '')}".strip()
        super().__init__(f"{answer}: {detail}" if detail else answer)
        self.status, self.retry_after = status, 0.0
        with suppress(urllib3.exceptions.InvalidHeader):
            self.retry_after = urllib3.Retry().parse_retry_after(retry_after or "0")


def retrying(attempt: Callable[[], T], progress: Callable[[], int] = int) -> T:
    """Repeat `attempt` while its failure may pass. Patience starts anew when `progress` moves."""
    reached = None
    while True:
        began = time.monotonic()
        if reached is None:
            reached, pauses, deadline = progress(), list(PAUSES_SECONDS), began + PATIENCE_SECONDS
        try:
            return attempt()
        except (OSError, http.client.HTTPException, urllib3.exceptions.HTTPError) as error:
            if not _may_pass(error):
                raise _as_builtin(error) from error.__cause__
            if progress() != reached:
                reached = None
                continue
            pause = pauses.pop(0) * random.uniform(0.7, 1) if pauses else PATIENCE_SECONDS
            resume = time.monotonic() + max(pause, getattr(error, "retry_after", 0))
            if resume > deadline:
                raise _as_builtin(error) from None
        while (left := resume - time.monotonic()) > 0:
            workers.leave_if_stopped()
            time.sleep(min(left, _POLL_SECONDS))


def _root(error: BaseException) -> BaseException:
    """Return the system's error that urllib3 has wrapped."""
    while isinstance(error, urllib3.exceptions.HTTPError):
        inner = [e for e in (error.__cause__, *error.args) if isinstance(e, BaseException)]
        if not inner:
            break
        error = inner[0]
    return error


def _may_pass(error: BaseException) -> bool:
    error = _root(error)
    if isinstance(error, StatusError):
        return error.status in (408, 429) or (error.status >= 500 and error.status != 501)
    if isinstance(error, urllib3.exceptions.ClosedPoolError):  # By another file of the checkpoint.
        return True
    if isinstance(error, socket.gaierror):
        return error.errno == socket.EAI_AGAIN
    if isinstance(error, ssl.SSLError):
        return isinstance(error, ssl.SSLEOFError | ssl.SSLZeroReturnError)
    is_from_system = isinstance(error, OSError) and error.errno is not None
    return is_from_system or isinstance(
        error, ConnectionError | TimeoutError | http.client.IncompleteRead
    )


def _as_builtin(error: BaseException) -> BaseException:
    error = _root(error)
    if isinstance(error, StatusError):
        kinds = {401: PermissionError, 403: PermissionError, 404: FileNotFoundError}
        return kinds.get(error.status, OSError)(*error.args)
    if isinstance(error, http.client.BadStatusLine) and not isinstance(error, OSError):
        return OSError("the reply is not HTTP")
    return error


class _Redirect(NamedTuple):
    url: str
    headers: urllib3.HTTPHeaderDict
    expiry: float


class Client:
    """The connections of one checkpoint, for any number of threads. A forked child has its own.

    With `keeps_redirects`, requests go straight to where a URL led, for a minute.
    """

    def __init__(self, options: WebOptions, keeps_redirects: bool) -> None:
        self._options, self._keeps_redirects = options, keeps_redirects
        self._redirects: dict[str, _Redirect] = {}
        self._managers: dict[tuple[str, str], urllib3.PoolManager] = {}
        _clients.add(self)

    @contextmanager
    def get(self, url: str, headers: Mapping[str, str]) -> Iterator[http.client.HTTPResponse]:
        """Give the reply at the end of the redirects, or raise `StatusError`."""
        options, first = self._options, url
        sent = urllib3.HTTPHeaderDict(options.headers)
        if options.params:
            url += ("&" if "?" in url else "?") + urlencode(options.params, doseq=True)
        if (kept := self._redirects.get(first)) and time.time() < kept.expiry:
            url, sent = kept.url, kept.headers.copy()
        for hops in range(1 + _MOST_REDIRECTS):
            parts = urlsplit(url)
            if parts.username is not None:
                sent.setdefault("Authorization", _login(parts))
            reply = self._send(parts, sent, {**headers, "Accept-Encoding": "identity"})
            # Only the reply of http.client, which urllib3 wraps, reads into a buffer with no copy.
            body: http.client.HTTPResponse = reply._fp  # type: ignore[attr-defined]
            is_reusable = False
            try:
                location = options.follows_redirects and reply.get_redirect_location()
                if location:
                    body.read(4096)
                elif reply.status in (200, 206, 412, 416):
                    if hops and self._keeps_redirects:
                        expiry = time.time() + _REDIRECT_SECONDS
                        self._redirects[first] = _Redirect(url, sent, expiry)
                    yield body
                elif kept and reply.status in (401, 403, 404, 410):
                    self._redirects.pop(first, None)
                    raise ConnectionError("the URL that the server redirected to has expired")
                else:
                    raise StatusError(reply.status, reply.headers.get("Retry-After"))
                is_reusable = body.isclosed()
            finally:
                if not is_reusable:
                    reply.close()
                reply.release_conn()
            if not location:
                return
            url = urljoin(url, quote(location, string.punctuation, "latin-1"))
            if _origin(urlsplit(url)) != _origin(parts):
                for name in _CREDENTIALS:
                    sent.discard(name)
        raise OSError(f"the server redirects more than {_MOST_REDIRECTS} times")

    def close(self) -> None:
        """Hang up. A later request connects again."""
        managers, self._managers = self._managers, {}
        for manager in managers.values():
            for key in manager.pools.keys():  # noqa: SIM118
                manager.pools[key].close()

    def _send(
        self, parts: SplitResult, users: urllib3.HTTPHeaderDict, ours: Mapping[str, str]
    ) -> urllib3.BaseHTTPResponse:
        headers = users.copy()
        headers.update(ours)
        scheme, host = origin = _origin(parts)
        if scheme not in ("http", "https"):
            raise OSError("the server redirects to a URL that is not HTTP")
        managers = self._managers
        manager = managers.get(origin) or managers.setdefault(origin, self._manager(scheme, host))
        target = (parts.path or "/") + (parts.query and f"?{parts.query}")
        return manager.urlopen(
            "GET",
            f"{scheme}://{host}/",
            # Only what no request line can hold is quoted: spaces, controls and all beyond ASCII.
            headers={**headers, _TARGET: quote(target, string.punctuation)},
            redirect=False,
            retries=False,
            preload_content=False,
            timeout=self._options.timeout,
        )

    def _manager(self, scheme: str, host: str) -> urllib3.PoolManager:
        proxy = self._options.proxy
        if not proxy and self._options.trusts_environment and not urllib.request.proxy_bypass(host):
            proxy = urllib.request.getproxies().get(scheme)
        settings: dict[str, Any] = {"maxsize": _IDLE_CONNECTIONS}
        if scheme == "https":
            settings |= {"ssl_context": self._tls, "cert_reqs": self._tls.verify_mode}
        manager = urllib3.PoolManager(**settings)
        if proxy:
            parts = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
            headers = {} if parts.username is None else {"Proxy-Authorization": _login(parts)}
            headers |= self._options.proxy_headers
            address = "://".join(_origin(parts))
            manager = urllib3.ProxyManager(address, proxy_headers=headers, **settings)
        manager.pool_classes_by_scheme = {"http": _Pool, "https": _SecurePool}
        return manager

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        if isinstance(self._options.ssl, ssl.SSLContext):
            return self._options.ssl
        context = ssl.create_default_context()
        if self._options.ssl is False:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return context


def _origin(parts: SplitResult) -> tuple[str, str]:
    return parts.scheme, parts.netloc.rpartition("@")[2].lower()


def _login(parts: SplitResult) -> str:
    return basic_auth(unquote(parts.username or ""), unquote(parts.password or ""))


@fork.after_fork
def _leave_connections_to_the_parent() -> None:
    for client in _clients:
        fork.keep_forever(client._managers)
        client._managers = {}


class _Receiver(io.RawIOBase):
    """Reads a socket in short waits, so that a stalled server cannot hold up a load's end."""

    def __init__(self, connection: socket.socket, file: io.BufferedReader) -> None:
        self._socket, self._timeout = connection, connection.gettimeout() or 0
        self._file = file  # The socket stays open as long as this does.
        connection.settimeout(_POLL_SECONDS)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        deadline = time.monotonic() + self._timeout
        while time.monotonic() < deadline:
            workers.leave_if_stopped()
            with suppress(TimeoutError):
                return self._socket.recv_into(buffer)
        raise TimeoutError(f"the server sent nothing for {self._timeout:g} s")

    def close(self) -> None:
        self._file.close()
        super().close()


class _Reader(io.BufferedReader):
    _is_after_headers = True

    def readinto(self, buffer: Any) -> int:
        """Return what has come, which a wait for the rest would lose if it failed."""
        if self._is_after_headers:  # `readinto1` would wait for more than came with them.
            self._is_after_headers, buffer = False, memoryview(buffer)[: len(self.peek())]
        return self.readinto1(buffer)


class _Response(http.client.HTTPResponse):
    def __init__(self, connection: socket.socket, *arguments: Any, **keywords: Any) -> None:
        super().__init__(connection, *arguments, **keywords)
        self._socket = connection

    def begin(self) -> None:
        # Not sooner: a proxy's reply to CONNECT never begins, and TLS needs the whole timeout.
        self.fp = _Reader(_Receiver(self._socket, self.fp))
        super().begin()


class _Connection(urllib3.connection.HTTPConnection):
    response_class = _Response

    def request(  # type: ignore[override]
        self, method: str, url: str, *, headers: Mapping[str, str], **keywords: Any
    ) -> None:
        """Send the target as it was given. `url` is `/`, or for a proxy the origin."""
        headers = dict(headers)
        target = url.removesuffix("/") + headers.pop(_TARGET)
        super().request(method, target, headers=headers, **keywords)


class _SecureConnection(_Connection, urllib3.connection.HTTPSConnection):
    pass


class _Pool(urllib3.HTTPConnectionPool):
    ConnectionCls = _Connection  # type: ignore[assignment]


class _SecurePool(urllib3.HTTPSConnectionPool):
    ConnectionCls = _SecureConnection  # type: ignore[assignment]
