"""Finds host memory for a driver."""

from typing import Any

import numpy as np


def host_address(buffer: Any) -> int:
    """Return the address of a flat buffer of bytes, which may be read-only."""
    # `array.ctypes` imports a module, which fails in a finalizer at interpreter exit.
    return int(np.frombuffer(buffer, np.uint8).__array_interface__["data"][0])
