"""The 20 dtypes, and which values and conversions each accepts.

ml_dtypes is slow to import, so it is loaded when one of its dtypes is first named.
"""

from __future__ import annotations

import numbers
import struct
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from storage_core._base.fork import importing
from storage_core._base.masks import refuse_masked
from storage_core.errors import InvalidArgumentError, UnsupportedDTypeError

DType: TypeAlias = np.dtype[Any]
DTypeLike: TypeAlias = npt.DTypeLike
NDArray: TypeAlias = npt.NDArray[Any]

_INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
_COMPLEX = ("complex64", "complex128")
_RARE = frozenset({"float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"})
_EXTENDED = ("bfloat16", "float8_e4m3fn", "float8_e5m2", *sorted(_RARE))
_FLOATING = ("float16", "float32", "float64", *_EXTENDED)
NAMES = ("bool", *_INTEGERS, *_FLOATING, *_COMPLEX)
# What a backend's `Convert` is given unless it lists its own. Put a new dtype in `_RARE`.
DEFAULT_CONVERTIBLE = frozenset(NAMES) - _RARE

# The `struct` codes that pack a Python number to the same bits as NumPy does.
_PACK_CODES = dict(zip((*_INTEGERS, "float16", "float32", "float64"), "bhiqBHIQefd", strict=True))

_resolved: dict[object, DType] = {}
_packers: dict[DType, Callable[[object], bytes]] = {}
# NumPy works `dtype.name` out in Python on every access.
_names: dict[DType, str] = {}
_last_size: tuple[DType | None, int] = None, 0


def resolve(spec: object) -> DType:
    """Return the one `numpy.dtype` object for anything that names a supported dtype."""
    try:
        return _resolved[spec]
    except (KeyError, TypeError):
        pass
    name = _name_from(spec)
    if name not in NAMES:
        hint = " A shape is one tuple, as in zeros((2, 3))." if type(spec) is int else ""
        raise UnsupportedDTypeError(
            f"{spec!r} is not a supported dtype. Use one of {', '.join(NAMES)}, "
            f"in native byte order.{hint}"
        )
    if name in _EXTENDED:
        with importing():
            import ml_dtypes  # noqa: F401  (registers its names with NumPy)
    dtype = np.dtype(name)
    _names[dtype] = name
    if name in _PACK_CODES:
        _packers[dtype] = struct.Struct(f"={_PACK_CODES[name]}").pack
    # `dtype.name` imports a module, which fails in a finalizer at interpreter exit.
    _resolved[dtype] = dtype
    if isinstance(spec, str | type | np.dtype):
        _resolved[spec] = dtype
    return dtype


def _name_from(spec: Any) -> str | None:
    if spec is None:
        return None
    if isinstance(spec, str) and spec in NAMES:
        return spec
    try:
        dtype = np.dtype(spec)
    except (TypeError, ValueError, SyntaxError):
        # Other libraries' dtypes print as "library.float32".
        return str(spec).rpartition(".")[2]
    return dtype.name if dtype.isnative else None


known_dtype = _resolved.get
"""Return the dtype for a spelling that `resolve` has seen, or None."""


def is_dtype(spec: object) -> bool:
    """Say whether something that was passed as another argument names a supported dtype."""
    plausible = isinstance(spec, str | type | np.dtype) or type(spec).__name__ == "dtype"
    return plausible and _name_from(spec) in NAMES


def name_of(dtype: DType) -> str:
    """Return the name of a resolved dtype."""
    return _names[dtype]


def size_of(dtype: DType) -> int:
    """Return the item size. The last answer is kept, since compiled code is slow to ask NumPy."""
    global _last_size
    last = _last_size
    if last[0] is not dtype:
        last = _last_size = dtype, dtype.itemsize
    return last[1]


def is_extended(dtype: DType) -> bool:
    """Say whether the dtype comes from ml_dtypes, so that NumPy's protocols cannot name it."""
    return dtype.isbuiltin == 2


def is_floating(dtype: DType) -> bool:
    return _names[dtype] in _FLOATING


def is_differentiable(dtype: DType) -> bool:
    return dtype.kind == "c" or is_floating(dtype)


def check_conversion(source: DType, target: DType) -> None:
    if source.kind == "c" and target.kind != "c":
        raise UnsupportedDTypeError(
            f"Converting {source} to {target} would drop the imaginary part. "
            "Take the real part or the magnitude first."
        )


def pattern_of(value: Any, dtype: DType) -> bytes:
    """Return the bytes of one element that holds `value`."""
    # A larger integer would be rounded twice on its way to a float.
    if type(value) is float or (type(value) is int and -(2**53) <= value <= 2**53):
        try:
            return _packers[dtype](value)
        except (KeyError, OverflowError, struct.error):
            pass
    number = _as_number(value)
    if isinstance(number, complex):
        check_conversion(np.dtype(complex), dtype)
    elif dtype.kind in "iu":
        limits = np.iinfo(dtype)
        if not (limits.min <= number <= limits.max and number == int(number)):
            raise InvalidArgumentError(
                f"{dtype} cannot hold {value!r}. "
                f"Use a whole number from {limits.min} to {limits.max}."
            )
        number = int(number)
    elif not -(2**63) <= number < 2**64:
        # NumPy has no integer type to convert this from.
        try:
            number = float(number)
        except OverflowError:
            raise InvalidArgumentError(f"The value is too large for {dtype}.") from None
    with np.errstate(all="ignore"):
        return np.array(number).astype(dtype).tobytes()


def _as_number(value: Any) -> int | float | complex:
    if isinstance(value, np.generic | np.ndarray) and value.ndim == 0:
        refuse_masked(value)
        value = value.item()
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        try:
            return float(value)
        except OverflowError:
            raise InvalidArgumentError("The value is too large for any dtype.") from None
    if isinstance(value, numbers.Complex):
        return complex(value)
    raise InvalidArgumentError(f"A fill value is one number, not {type(value).__name__}.")
