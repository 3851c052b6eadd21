"""Tells which of a folder's many writers will never be committed, so that they can be cleared.

A writer that has ended well may be waiting for its commit, so only a commit clears such a one.
Until it ends, it keeps a *mark*, whose name says which process it is. A wrong guess here costs a
commit, which then raises, and never a checkpoint.
"""

from __future__ import annotations

import os
import socket
import time
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from storage_core._checkpoint import committing
from storage_core._checkpoint.stores.base import Store

_LONGEST_WRITE_NS = 24 * 3600 * 10**9


@contextmanager
def writing(store: Store, began: int) -> Iterator[str]:
    """Clear the writers that were killed, and give the tag of a new one that `began` then."""
    if dead := _killed(store):
        committing.clear(store, lambda tag: tag not in dead)
    with committing.claiming(store, str(began).encode()) as tag:
        mark = f".storage-core-{tag}-{began}-{_machine()}-{os.getpid()}.writing"
        try:
            with store.create(mark, 0):
                pass
            yield tag
            store.delete(mark)
        except BaseException:
            with suppress(OSError):
                committing.remove_writers(store, {tag})
            raise


def clear_before(store: Store, newest: int, committed: Collection[str], own: bytes | None) -> None:
    """Clear all but the writers that began after `newest`, which may be of the next checkpoint."""
    dead = {*_killed(store), *committed}

    def is_later(tag: str) -> bool:
        began = b"" if tag in dead else store.read(committing.claim_of(tag)) or b""
        return began.isdigit() and int(began[:20]) > newest

    committing.clear(store, is_later, own)


def _killed(store: Store) -> set[str]:
    machine, oldest = _machine(), time.time_ns() - _LONGEST_WRITE_NS
    ended = {
        mark[0]: mark["tag"]
        for mark in filter(None, map(committing.MARK.fullmatch, store.names()))
        if int(mark["began"]) < oldest or (mark["machine"] == machine and _has_ended(mark["pid"]))
    }
    # A process may have finished and exited since the listing.
    return {ended[name] for name in store.names() if name in ended} if ended else set()


def _machine() -> str:
    """Return what is equal for processes that mean the same by a process id."""
    facts = socket.gethostname()
    with suppress(OSError):
        facts += Path("/proc/sys/kernel/random/boot_id").read_text()
        facts += os.readlink("/proc/self/ns/pid")
    return f"{zlib.crc32(os.fsencode(facts)):08x}"


def _has_ended(pid: str) -> bool:
    try:
        if os.name == "posix":  # On Windows, this would kill it.
            os.kill(int(pid), 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False
