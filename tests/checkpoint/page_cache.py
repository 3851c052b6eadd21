"""What Linux's page cache holds of a file."""

import ctypes
import mmap
import os

import numpy as np


def evict(path):
    with open(path, "rb") as file:
        os.fsync(file)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def cached_bytes(path):
    mapped = np.memmap(path, mode="r")
    pages = np.zeros(-(-mapped.size // mmap.PAGESIZE), np.uint8)
    assert not ctypes.CDLL(None).mincore(mapped.ctypes, ctypes.c_size_t(mapped.size), pages.ctypes)
    return int((pages & 1).sum()) * mmap.PAGESIZE
