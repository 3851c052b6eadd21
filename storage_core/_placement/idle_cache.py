"""Lets Linux take back the pages of cached host blocks that have lain idle for a second or two.

A program that has dropped its tensors may never call us again, so a thread does this. The blocks
stay cached, and keep their pages for as long as nobody else needs them.
"""

from __future__ import annotations

import _thread
import ctypes
import mmap
import os
import sys
import time
from contextlib import suppress

import numpy as np

from storage_core._base.locks import lock
from storage_core._base.sizes import MIB
from storage_core._device.context import DeviceContext
from storage_core._memory.allocation import address_of
from storage_core._memory.block import Block
from storage_core._memory.pool import Pool

_TICK_SECONDS = 1.0
# A smaller pool is not worth a thread, nor a smaller block a system call.
_LEAST_POOL_BYTES, _LEAST_BLOCK_BYTES = 32 * MIB, 2**15
_MADV_FREE = 8

_watching_process = 0


def watch(context: DeviceContext, pool: Pool) -> None:
    """Start the thread if the host's pool has grown large."""
    global _watching_process
    if _is_large(pool) and _watching_process != os.getpid() and sys.platform == "linux":
        _watching_process = os.getpid()
        with suppress(RuntimeError):  # No more threads are to be had.
            _thread.start_new_thread(_watch, (context, pool))


def _is_large(pool: Pool) -> bool:
    return pool.allocated + pool.cached >= _LEAST_POOL_BYTES


def _watch(context: DeviceContext, pool: Pool) -> None:
    global _watching_process
    done = idle = 0  # The ages up to which blocks have been offered, and have lain for a tick.
    while _is_large(pool):
        time.sleep(_TICK_SECONDS)
        for block in pool.cached_since(done, idle, _LEAST_BLOCK_BYTES) if idle > done else ():
            with lock:
                if block.age and block.age <= idle and block.pending is None:
                    _offer(context, block)
        if pool.returned:
            pool.in_use()
        done, idle = idle, pool.clock
    _watching_process = 0


def _offer(context: DeviceContext, block: Block) -> None:
    assert context.host_memory is not None
    address = address_of(np.frombuffer(context.host_memory.view(block.handle), np.uint8))
    skipped = -address % mmap.PAGESIZE
    length = (block.size - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
    # With the GIL kept, this thread cannot be stopped at exit while it has the lock.
    madvise = ctypes.PyDLL(None).madvise
    madvise(ctypes.c_void_p(address + skipped), ctypes.c_size_t(length), _MADV_FREE)
