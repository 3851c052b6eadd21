"""Keeps several requests under way for a load that can fill only one chunk at a time."""

from __future__ import annotations

from storage_core._checkpoint import workers
from storage_core._checkpoint.sources.base import Source


def widened(source: Source) -> Source:
    """Return what shares each long read of a remote source among threads, if it allows that."""
    threads = min(workers.thread_limit(source.threads), source.threads)
    gains = threads > 1 and not source.is_sequential
    return _Wide(source, threads) if gains else source


class _Wide(Source):
    def __init__(self, inner: Source, threads: int) -> None:
        self.name, self.size, self._inner, self.threads = inner.name, inner.size, inner, threads

    def read_into(self, buffers: list[memoryview], position: int) -> None:
        step, done = self._inner.request_bytes, 0
        requests: dict[int, list[memoryview]] = {}
        for buffer in buffers:
            while buffer:
                part = buffer[: step - done % step]
                requests.setdefault(position + done - done % step, []).append(part)
                buffer, done = buffer[len(part) :], done + len(part)

        def read(start: int) -> tuple[()]:
            self._inner.read_into(requests[start], start)
            return ()

        workers.share(requests, read, id, min(self.threads, len(requests)))
