"""Keeps a limit a real bound where blocks come from `malloc`, as on the host and on PoCL.

glibc keeps freed blocks resident, in holes that the next sizes may not fit.
"""

import ctypes
import sys

from storage_core._base.sizes import MIB

_MOST_GROWTH = 16 * MIB

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
_growth = 0


def expect(nbytes: int) -> None:
    """Note that a block is about to be made, and now and then give the holes to the system."""
    global _growth
    _growth += nbytes
    if _growth > _MOST_GROWTH and _trim is not None:
        _growth = 0
        _trim(ctypes.c_size_t(0))
