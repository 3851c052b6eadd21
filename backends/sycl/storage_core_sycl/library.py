"""The calls that dpctl's C library has and its Python API lacks.

They copy at an offset, fill, and say where an address lies. A failed one returns null, and prints
its reason only if DPCTL_VERBOSITY is set.
"""

from __future__ import annotations

import ctypes
import sys
from ctypes import c_bool, c_int, c_size_t, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any

import dpctl

_NAME = "DPCTLSyclInterface.dll" if sys.platform == "win32" else "libDPCTLSyclInterface.so"
# A pip install has it beside the package. Elsewhere dpctl has loaded it, so its name is enough.
_beside = Path(dpctl.__file__).with_name(_NAME)
_library = ctypes.CDLL(str(_beside) if _beside.exists() else _NAME)

_USM_UNKNOWN, _USM_HOST = 0, 3


def _declare(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.CFUNCTYPE(result, *parameters)((f"DPCTL{name}", _library))


_memcpy = _declare("Queue_Memcpy", c_void_p, c_void_p, c_void_p, c_void_p, c_size_t)
_fills = {
    size: _declare(f"Queue_Fill{size * 8}", c_void_p, c_void_p, c_void_p, value, c_size_t)
    for size, value in {1: c_uint8, 2: c_uint16, 4: c_uint32, 8: c_uint64, 16: c_void_p}.items()
}
_delete_event = _declare("Event_Delete", None, c_void_p)
_pointer_type = _declare("USM_GetPointerType", c_int, c_void_p, c_void_p)
_pointer_device = _declare("USM_GetPointerDevice", c_void_p, c_void_p, c_void_p)
_same_device = _declare("Device_AreEq", c_bool, c_void_p, c_void_p)
_delete_device = _declare("Device_Delete", None, c_void_p)


def copy(queue: dpctl.SyclQueue, target: int, source: int, nbytes: int) -> None:
    """Queue a copy between two addresses, either of which may be the host's."""
    _accept(_memcpy(queue.addressof_ref(), target, source, nbytes), "copy")


def fill(queue: dpctl.SyclQueue, target: int, pattern: bytes, count: int) -> None:
    """Queue `count` repeats of a pattern. The widest one is passed by address."""
    value = pattern if len(pattern) == 16 else int.from_bytes(pattern, sys.byteorder)
    _accept(_fills[len(pattern)](queue.addressof_ref(), target, value, count), "fill")


def can_reach(device: dpctl.SyclDevice, address: int) -> bool:
    """Say whether an address is USM of the default context, on the device or on the host."""
    if not 0 < address < 2**64:
        return False
    context = device.sycl_platform.default_context
    kind = _pointer_type(address, context.addressof_ref())
    if kind in (_USM_UNKNOWN, _USM_HOST):
        return bool(kind == _USM_HOST)
    owner = _pointer_device(address, context.addressof_ref())
    try:
        return bool(_same_device(owner, device.addressof_ref()))
    finally:
        _delete_device(owner)


def _accept(event: int | None, what: str) -> None:
    if event is None:
        raise RuntimeError(f"SYCL refused the {what}; set DPCTL_VERBOSITY=error to see why")
    _delete_event(event)
