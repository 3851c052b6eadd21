"""What the tests run in other processes. Importing no more than this keeps them quick to start."""

import os
import signal
from contextlib import suppress
from pathlib import Path

import storage_core as sc

# How /proc names an arena. Some builds of Python, such as conda-forge's, lack `memfd_create`.
ARENA = "/memfd:storage_core" if hasattr(os, "memfd_create") else "/dev/shm/#"


def arena_descriptors():
    """List the sizes in memory of the arenas that this process has open, one for a descriptor."""
    sizes = []
    for link in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            if os.readlink(link).startswith(ARENA):
                sizes.append(link.stat().st_blocks * 512)
    return sizes


def mapping_of(storage):
    """Return the system's line on the mapping that starts with a storage."""
    address = f"{storage.numpy().ctypes.data:x}-"
    lines = Path("/proc/self/maps").read_text().splitlines()
    return next(line for line in lines if line.startswith(address))


def fill(storage, value):
    storage.fill(value)


def converse(argument, requests, replies):
    """Write through views that came by both routes, and reply with memory made here."""
    argument.numpy()[...] = 1
    queued = requests.get()
    replies.put(queued.tolist())
    queued.fill(2)
    replies.put(sc.to_shared(sc.full(3, 7)))


def reply(replies, *values):
    """Send the values back or, with none, memory that no other process has."""
    replies.put(values or sc.to_shared(sc.full(3, 7)))


def number_all(requests, count):
    """Write its own position into each storage of a list, and of `count` more messages."""
    storages = requests.get() + [requests.get() for _ in range(count)]
    for number, storage in enumerate(storages):
        storage.fill(number)
    assert len(arena_descriptors()) <= 4


def share_number(number):
    return sc.to_shared(sc.full(3, number))


def share_and_die():
    """Return shared memory, and be killed before anyone has fetched it."""
    shared = sc.to_shared({"storage": sc.zeros(2), "tensor": sc.astensor([1.0])})
    signal.setitimer(signal.ITIMER_REAL, 0.3)
    return shared


def reply_and_give_up(replies, abandoned):
    abandoned.put(share_number(1))
    abandoned.cancel_join_thread()
    reply(replies)


def batch(number):
    return sc.to_shared({"x": sc.full(2**18, number), "label": sc.full(8, number, "int64")})


def hold_until_killed(pipe, inherited):
    """Report the last value of what came with the process, and send one of two new objects."""
    pipe.recv()
    made = sc.to_shared([sc.full(1, 3), sc.full(2**20, 4)])
    pipe.send((inherited[-1:].tolist(), made[0]))
    signal.pause()
