"""Maps files without keeping a descriptor, which before Python 3.13 an `mmap` of a file does."""

from __future__ import annotations

import ctypes
import mmap
import os
import sys

_FIXED = 0x10
# Without this, Linux refuses a private map that is larger than its memory.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000) if sys.platform == "linux" else 0


def map_file(descriptor: int, start: int, nbytes: int, *, shared: bool) -> memoryview:
    """Map a range for writing. Unless it is `shared`, writes reach no file and no other map."""
    skipped = start % mmap.ALLOCATIONGRANULARITY
    start, nbytes = start - skipped, nbytes + skipped
    if not hasattr(mmap, "MAP_PRIVATE"):  # Windows
        access = mmap.ACCESS_WRITE if shared else mmap.ACCESS_COPY
        return memoryview(mmap.mmap(descriptor, nbytes, access=access, offset=start))[skipped:]
    # The file takes the place of a blank map, whose object unmaps it in the end.
    memory = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE | _NO_RESERVE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    call = ctypes.CDLL(None, use_errno=True).mmap
    call.restype = ctypes.c_void_p
    call.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    flags = _FIXED | (mmap.MAP_SHARED if shared else mmap.MAP_PRIVATE | _NO_RESERVE)
    if call(address, nbytes, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, start) != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return memoryview(memory)[skipped:]
