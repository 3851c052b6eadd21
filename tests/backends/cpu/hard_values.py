"""For each dtype, the values that a conversion is most likely to get wrong."""

from functools import cache

import ml_dtypes
import numpy as np

from tests.backends.cpu.blocks import noise

INTEGERS = [f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u")]
FLOAT8 = [f"float8_{name}" for name in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")]
SMALL_FLOATS = ["float16", "bfloat16", *FLOAT8]
DTYPES = ["bool", *INTEGERS, "float32", "float64", *SMALL_FLOATS]


def bits_of(values):
    return values.view(f"u{values.itemsize}")


@cache
def hard_values(name):
    """Return every value of a dtype of up to 16 bits, and the edges and a sample of a wider one."""
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    if dtype.itemsize <= 2:
        count = 2 if name == "bool" else 256**dtype.itemsize
        return np.arange(count, dtype=f"u{dtype.itemsize}").view(dtype)
    with np.errstate(all="ignore"):
        edges = integer_edges(dtype) if name in INTEGERS else float_edges(dtype)
    return np.concatenate([edges, noise(4096 * dtype.itemsize).view(dtype)])


def integer_edges(dtype):
    """Return ties to even and to odd for every mantissa's width, and values just beside them.

    A neighbour becomes the tie itself if it is first rounded to a wider float.
    """
    magnitudes = {
        2**power + (halves << power >> precision) + sign * step
        for power in range(65)
        for precision in (1, 3, 4, 8, 11, 24, 53)
        for halves in (0, 1, 3)
        for step in (0, 1, 2**7, 2**8, 2**10, 2**11)
        for sign in (1, -1)
    }
    bounds = np.iinfo(dtype)
    values = sorted(magnitudes | {-magnitude for magnitude in magnitudes})
    return np.array([value for value in values if bounds.min <= value <= bounds.max], dtype)


def ties_of(name):
    """Return the midpoints between a small float's values, up to the one where it overflows."""
    values = np.abs(hard_values(name).astype(np.float64))
    grid = np.unique(values[np.isfinite(values)])
    grid = np.append(grid, 2 * grid[-1] if "e8m0" in name else 2 * grid[-1] - grid[-2])
    return (grid[:-1] + grid[1:]) / 2


def float_edges(dtype):
    """Return ties, powers of two from the subnormals up, and infinity, each with its neighbours."""
    powers = 2.0 ** np.arange(-1074, 1024)
    float32_ties = [powers * (1 + 2**-24), powers * (1 + 3 * 2**-24), np.arange(1, 9) * 2.0**-150]
    points = [*map(ties_of, SMALL_FLOATS), powers, *float32_ties, np.arange(600) / 2, [np.inf]]
    bits = np.unique(bits_of(np.concatenate(points).astype(dtype)))
    # Above infinity is the NaN with only its lowest bit set, and below zero the one with all.
    values = np.concatenate([bits - 1, bits, bits + 1]).view(dtype)
    return np.concatenate([values, -values])
