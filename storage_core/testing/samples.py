"""Test data, the same on every run, and the results that NumPy gives for it."""

from __future__ import annotations

import functools
from typing import Any, TypeAlias

import ml_dtypes  # noqa: F401  (teaches NumPy the names of its dtypes)
import numpy as np
import numpy.typing as npt

from storage_core._base.dtypes import NAMES

Array: TypeAlias = npt.NDArray[Any]

MIB = 2**20

# A prime, so that data which lands a whole number of chunks away never looks right.
_PERIOD = 65_521


def noise(count: int, dtype: str = "uint8", *, seed: int = 0) -> Array:
    """Return arbitrary bit patterns, NaNs included, which only an exact copy preserves."""
    nbytes = count * np.dtype(dtype).itemsize
    period = np.random.default_rng(seed).integers(
        2 if dtype == "bool" else 256, size=min(nbytes, _PERIOD), dtype="uint8"
    )
    return np.tile(period, nbytes // _PERIOD + 1)[:nbytes].view(dtype)


def patched(original: Array, offset: int, data: Array) -> Array:
    """Return a copy of `original` with the bytes of `data` at a byte offset."""
    result = original.copy()
    result.view("uint8")[offset : offset + data.nbytes] = data.view("uint8")
    return result


def is_integer(dtype: str) -> bool:
    return "int" in dtype


def is_complex(dtype: str) -> bool:
    return "complex" in dtype


def conversion_targets(dtype: str) -> list[str]:
    """List the other dtypes that `dtype` converts to."""
    return [name for name in NAMES if name != dtype and is_complex(name) >= is_complex(dtype)]


def conversion_case(source: str, target: str) -> tuple[Array, Array]:
    """Return hard values whose conversion is specified, and what `astype` makes of them."""
    values = _hard_values(source)
    with np.errstate(all="ignore"):
        if is_integer(target) and "float" in source:
            whole, bounds = np.trunc(values.astype("float64")), np.iinfo(target)
            values = values[(whole >= bounds.min) & (whole < float(bounds.max + 1))]
        return values, values.astype(target)


def with_plain_nans(values: Array) -> Array:
    """Return a copy whose NaNs all have one pattern, since a conversion may choose the payload."""
    result = values.copy()
    parts = result.view(result.real.dtype)
    if "float" in parts.dtype.name:
        with np.errstate(invalid="ignore"):
            parts[np.isnan(parts)] = np.nan
    return result


@functools.cache
def _hard_values(dtype: str) -> Array:
    itemsize = np.dtype(dtype).itemsize
    if dtype == "bool":
        return noise(67, dtype)
    if itemsize <= 2:
        return np.arange(256**itemsize, dtype=f"uint{8 * itemsize}").view(dtype)
    if is_complex(dtype):
        parts = _hard_values(f"float{4 * itemsize}")
        return np.stack([parts, parts[::-1]], axis=1).reshape(-1).view(dtype)
    edges = _integer_edges(dtype) if is_integer(dtype) else _float_edges(dtype)
    return np.concatenate([edges, noise(1001, dtype)])


def _integer_edges(dtype: str) -> Array:
    """Return powers of two, the ties above them for each width of mantissa, and neighbours."""
    magnitudes = {
        2**power + (2**power >> precision) + step
        for power in range(65)
        for precision in (3, 4, 8, 11, 24, 53, 65)
        for step in (-1, 0, 1)
    }
    bounds = np.iinfo(dtype)
    signed = sorted(magnitudes | {-magnitude for magnitude in magnitudes})
    return np.array([value for value in signed if bounds.min <= value <= bounds.max], dtype)


def _float_edges(dtype: str) -> Array:
    """Return the ties of each narrower format with their neighbours, zeros, infinities and NaNs."""
    points = [np.array([0, 0.5, 1, 1.5, 2.5, 2**31, 2**32, 2**63, 1 + 2**-24, 2**-150, np.inf])]
    with np.errstate(all="ignore"):
        for narrow in ("float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"):
            exact = _hard_values(narrow).astype("float64")
            grid = np.unique(np.abs(exact[np.isfinite(exact)]))
            grid = np.append(grid, 2 * grid[-1] - grid[-2])
            ties = (grid[:-1] + grid[1:]) / 2
            points += [ties[:128], ties[::61], ties[-2:]]
        centres = np.append(np.concatenate(points).astype(dtype), np.finfo(dtype).max)
    bits = centres.view(f"uint{8 * centres.itemsize}")
    # One step above infinity is the NaN whose only payload bit is the lowest.
    positive = np.concatenate([bits - 1, bits, bits + 1]).view(dtype)
    return np.concatenate([positive, -positive])
