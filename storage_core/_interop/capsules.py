"""Reads and writes DLPack capsules, with NumPy as the owner of every one.

A deleter written in Python crashes when it runs with an exception pending. So an export is NumPy's
capsule of a stand-in array, with its fields overwritten, and an import is shown to NumPy as one
host byte. NumPy never sees the real pointer, and its C code runs the deleters.
"""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

import numpy as np

from storage_core._base import dtypes
from storage_core._base.dtypes import DType
from storage_core._base.layout import MAX_AXES, Axes
from storage_core._interop.arrays import ArrayInterface
from storage_core.errors import InvalidArgumentError, UnsupportedDTypeError

VERSION = (1, 1)
CPU = (1, 0)

_READ_ONLY, _COPIED = 1, 2
_TYPE_CODES = {
    **{f"int{bits}": (0, bits) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (1, bits) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (2, bits) for bits in (16, 32, 64)},
    "bfloat16": (4, 16),
    "complex64": (5, 64),
    "complex128": (5, 128),
    "bool": (6, 8),
    "float8_e4m3fn": (10, 8),
    "float8_e4m3fnuz": (11, 8),
    "float8_e5m2": (12, 8),
    "float8_e5m2fnuz": (13, 8),
    "float8_e8m0fnu": (14, 8),
}
_TYPE_NAMES = {code: name for name, code in _TYPE_CODES.items()}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("context", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


# Prototypes of our own, since the attributes of `ctypes.pythonapi` are shared with everyone.
_is_valid = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_BYTE = c_uint8()


class Contents(NamedTuple):
    """What a capsule says. Strides count elements, and None means C order."""

    address: int
    device: tuple[int, int]
    dtype: DType
    shape: Axes
    strides: Axes | None
    readonly: bool


def wrap(contents: Contents, owner: object, *, versioned: bool, copied: bool) -> object:
    """Make a capsule that keeps `owner` alive until its consumer lets go."""
    ndim = len(contents.shape)
    shape = (c_int64 * ndim)(*contents.shape)
    strides = (c_int64 * ndim)(*contents.strides or ())
    byte = {"version": 3, "data": (ctypes.addressof(_BYTE), False), "typestr": "|u1", "shape": ()}
    stand_in = np.asarray(ArrayInterface(byte, owner, shape, strides))
    capsule = stand_in.__dlpack__(max_version=(1, 0) if versioned else None)
    tensor, header = _open(capsule)
    _overwrite(
        tensor,
        _Tensor(
            contents.address,
            *contents.device,
            ndim,
            *_TYPE_CODES[dtypes.name_of(contents.dtype)],
            1,
            shape,
            strides,
        ),
    )
    if header is not None:
        header.major, header.minor = VERSION
        header.flags = _READ_ONLY * contents.readonly | _COPIED * copied
    return capsule


def consume(capsule: object) -> tuple[Contents, object]:
    """Return what a capsule says, and an object whose end releases the memory."""
    tensor, header = _open(capsule)
    name = _TYPE_NAMES.get((tensor.code, tensor.bits)) if tensor.lanes == 1 else None
    if name is None:
        raise UnsupportedDTypeError(
            f"DLPack type code {tensor.code} with {tensor.bits} bits and {tensor.lanes} lanes "
            "is not a supported dtype. Convert the data first."
        )
    if not 0 <= tensor.ndim <= MAX_AXES or (tensor.ndim and not tensor.shape):
        raise InvalidArgumentError(f"The DLPack capsule has no shape for its {tensor.ndim} axes.")
    contents = Contents(
        tensor.data + tensor.byte_offset if tensor.data else 0,  # Null plus an offset is null.
        (tensor.device_type, tensor.device_id),
        dtypes.resolve(name),
        tuple(tensor.shape[axis] for axis in range(tensor.ndim)),
        tuple(tensor.strides[axis] for axis in range(tensor.ndim)) if tensor.strides else None,
        # The old format has no flag, and its producers, such as JAX, are often immutable.
        header is None or bool(header.flags & _READ_ONLY),
    )
    original = _Tensor.from_buffer_copy(tensor)
    disguise = _Tensor(ctypes.addressof(_BYTE), *CPU, 0, *_TYPE_CODES["uint8"], 1)
    try:
        _overwrite(tensor, disguise)
        owner = np.from_dlpack(_Offer(capsule))
    finally:
        _overwrite(tensor, original)
    return contents, owner


class _Offer(NamedTuple):
    capsule: object

    def __dlpack__(self, **ignored: object) -> Any:
        return self.capsule


def _open(capsule: object) -> tuple[_Tensor, _Versioned | None]:
    if _is_valid(capsule, b"dltensor"):
        return _Tensor.from_address(_pointer(capsule, b"dltensor")), None
    if not _is_valid(capsule, b"dltensor_versioned"):
        raise InvalidArgumentError(f"__dlpack__ returned {capsule!r}, not an unused capsule.")
    header = _Versioned.from_address(_pointer(capsule, b"dltensor_versioned"))
    if header.major != VERSION[0]:
        raise InvalidArgumentError(
            f"The capsule is of DLPack {header.major}.{header.minor}, and only {VERSION[0]}.x "
            "can be read."
        )
    return header.tensor, header


def _overwrite(tensor: _Tensor, fields: _Tensor) -> None:
    ctypes.memmove(ctypes.addressof(tensor), ctypes.addressof(fields), ctypes.sizeof(_Tensor))
