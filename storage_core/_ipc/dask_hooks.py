"""Sizes for Dask, which calls this hook itself. Nothing here imports it.

Dask sends and spills objects with pickle's out-of-band buffers, so those need no hook.
"""

from __future__ import annotations

import sys
from typing import Any

from storage_core._api.array import BaseArray
from storage_core._interop.serial import stored_form


def register_sizeof(sizeof: Any) -> None:
    """The `dask.sizeof` entry point."""
    sizeof.register(BaseArray, _size_of)


def _size_of(source: BaseArray) -> int:
    """Count the bytes that sending or spilling the object would move."""
    view = source._view
    nbytes = 0 if view.allocation.context.is_meta else stored_form(view)[0].nbytes
    return sys.getsizeof(source) + nbytes
