"""Calls into fsspec that are retried, timed and interrupted as our own requests are."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from storage_core._checkpoint import workers
from storage_core._checkpoint.sources.base import as_os_error, import_extra
from storage_core.errors import StorageError

T = TypeVar("T")

STALL_SECONDS = 25.0
_POLL_SECONDS = 0.1


def retried(name: str, call: Callable[[], T], *, apart: bool) -> T:
    """Repeat `call` while its failure may pass, and then raise an `OSError` with the status.

    `apart` runs it on a thread that is left behind if it stalls or the load ends. So it must be
    short, write to nobody's memory, and share no connection.
    """
    client = import_extra(f"{__package__}.client", "remote", "Loading from a URL")

    def attempt() -> T:
        try:
            return _apart(call) if apart else call()
        except StorageError:
            raise
        except Exception as error:
            failure = _translated(error, client)
            raise failure from failure.__cause__

    with as_os_error(name):
        result: T = client.retrying(attempt)
    return result


def _apart(call: Callable[[], T]) -> T:
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="storage-core-request", daemon=True).start()
    deadline = time.monotonic() + STALL_SECONDS
    while not outcome.done():
        workers.leave_if_stopped()
        if time.monotonic() > deadline:
            raise TimeoutError(f"the server did not answer within {STALL_SECONDS:g} s")
        with suppress(TimeoutError):
            outcome.exception(_POLL_SECONDS)
    return outcome.result()


def _translated(error: BaseException, client: Any) -> BaseException:
    """Find the status or the lost connection, which fsspec may have called a missing file."""
    aiohttp = sys.modules.get("aiohttp")
    lost = (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError) if aiohttp else ()
    for cause in _chain(error):
        status, headers = _reply_of(cause)
        if status == 404:
            break
        if isinstance(status, int) and 400 <= status < 600:
            failure: OSError = client.StatusError(status, headers.get("retry-after"), str(error))
            return failure
        if isinstance(cause, TimeoutError):
            return TimeoutError(str(cause) or "the server did not answer in time")
        if isinstance(cause, (ConnectionError, *lost)) and "Certificate" not in repr(cause):
            return ConnectionError(str(cause))
    return error


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(8):
        if error is not None:
            yield error
            error = error.__cause__ or error.__context__


def _reply_of(error: Any) -> tuple[Any, Any]:
    """Return the status and the headers, from where botocore, aiohttp, gcsfs or Azure has them."""
    reply = getattr(error, "response", None)
    if isinstance(reply, dict):
        facts = reply.get("ResponseMetadata", {})
        return facts.get("HTTPStatusCode"), facts.get("HTTPHeaders", {})
    holder = error if reply is None else reply
    found = (getattr(holder, key, None) for key in ("status", "status_code", "code"))
    return next(filter(None, found), None), getattr(holder, "headers", None) or {}
