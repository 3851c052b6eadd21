"""Keeps allocations alive while a message is under way, and hands over a holder of their ranges.

The message holds a ticket: a secret that the receiver shows, once, at the sender's local socket.
An offer costs no descriptor, so any number may be open, and the socket has no file to leave behind.
"""

from __future__ import annotations

import errno
import multiprocessing
import os
import socket
import threading
import time
from contextlib import suppress
from multiprocessing import util
from multiprocessing.queues import Queue
from typing import Any, NamedTuple

from storage_core._base.fork import after_fork
from storage_core._base.locks import lock
from storage_core._base.sizes import aligned
from storage_core._ipc import arenas, range_locks
from storage_core._memory.allocation import Allocation

# How long a worker that has finished waits for its last messages to be read.
LINGER_SECONDS = 5.0
# How long a caller may take to show its ticket, while the others wait.
_PATIENCE_SECONDS = 10.0
_SECRET_BYTES = 16


class Ticket(NamedTuple):
    address: bytes
    secret: bytes


class _Loan(NamedTuple):
    descriptor: int
    allocations: list[Allocation]
    sender: threading.Thread


class _Server:
    """This process's open offers, and the thread that answers for them."""

    def __init__(self) -> None:
        self.offers: dict[bytes, _Loan] = {}
        self.address = b"\0storage_core-" + os.urandom(_SECRET_BYTES).hex().encode()
        self.listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.listener.settimeout(None)
        self.listener.bind(self.address)
        self.listener.listen(socket.SOMAXCONN)
        threading.Thread(target=self._serve, name="storage_core offers", daemon=True).start()

    def _serve(self) -> None:
        while True:
            try:
                self._answer(self.listener.accept()[0])
            except OSError:
                time.sleep(0.01)  # The caller has gone, or no descriptor is free just now.

    def _answer(self, connection: socket.socket) -> None:
        with connection:
            connection.settimeout(_PATIENCE_SECONDS)
            secret = connection.recv(_SECRET_BYTES)
            offer = self.offers.get(secret)
            holders = []
            try:
                if offer is not None:
                    holders.append(range_locks.new_holder(offer.descriptor))
                    for allocation in offer.allocations:
                        hold(holders[0], allocation)
                socket.send_fds(connection, [b"."], holders)
            finally:
                for holder in holders:
                    os.close(holder)
                # Only now, since this process may exit as soon as it has no offers.
                self.offers.pop(secret, None)


_server: _Server | None = None


def hold(holder: int, allocation: Allocation) -> None:
    home = arenas.home_of(allocation)
    assert home is not None
    range_locks.hold(holder, home.start, aligned(home.nbytes))


def offer(descriptor: int, allocations: list[Allocation]) -> Ticket:
    """Offer allocations of the arena with this descriptor. The list may grow until it is sent."""
    global _server
    secret = os.urandom(_SECRET_BYTES)
    with lock:
        if _server is None:
            _server = _Server()
        _server.offers[secret] = _Loan(descriptor, allocations, threading.current_thread())
        return Ticket(_server.address, secret)


def fetch(ticket: Ticket) -> int | None:
    """End an offer. Return a holder of its ranges, or None if the sender no longer has it."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.settimeout(None)
        with suppress(ConnectionError):
            connection.connect(ticket.address)
            connection.send(ticket.secret)
            _, descriptors, flags, _ = socket.recv_fds(connection, 1, 1)
            if flags & socket.MSG_CTRUNC:
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
            return descriptors[0] if descriptors else None
    return None


def _linger() -> None:
    deadline = time.monotonic() + LINGER_SECONDS
    abandoned = _abandoned_feeders()
    while multiprocessing.parent_process() and _server and time.monotonic() < deadline:
        if all(offer.sender in abandoned for offer in _server.offers.copy().values()):
            return
        time.sleep(0.005)


def _abandoned_feeders() -> list[threading.Thread]:
    """Return the threads that send for those of this worker's queues that it has given up on.

    With `cancel_join_thread`, a worker says that its exit must not wait for a queue's messages.
    A DataLoader's workers do so when its loop is left, and nobody will read their last batches.
    `multiprocessing` has no public way to ask for any of this.
    """
    process = multiprocessing.current_process()
    arguments = (*getattr(process, "_args", ()), *getattr(process, "_kwargs", {}).values())
    queues: list[Any] = [each for each in arguments if isinstance(each, Queue)]
    return [queue._thread for queue in queues if queue._joincancelled]


def _linger_at_exit(_: object = None) -> None:
    # Queues flush at priority -5, and may make offers while they do.
    util.Finalize(None, _linger, exitpriority=-10)


# A new worker forgets the finalizers that it has inherited, and then runs these callbacks.
_linger_at_exit()
util.register_after_fork(_Server, _linger_at_exit)


@after_fork
def _leave_offers_to_the_parent() -> None:
    global _server
    if _server is not None:
        # Were the socket open here, a call to a dead parent would wait for ever.
        _server.listener.close()
        _server.offers.clear()
        _server = None
