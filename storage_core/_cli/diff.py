"""Compare the tensors of two checkpoints of any formats, in bounded memory."""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable

import numpy as np

from storage_core._api.tensor import Tensor
from storage_core._base.dtypes import NDArray
from storage_core._checkpoint import Checkpoint, TensorInfo
from storage_core._checkpoint.text import printable
from storage_core._cli.meter import Meter, counted

ERROR_STATUS = 2
_READ_ELEMENTS, _COMPARED_ELEMENTS = 1 << 21, 1 << 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="any checkpoint that `load` reads")
    parser.add_argument("b", metavar="B", help="the one to compare it with")
    for flag, meaning in (("--atol", "absolute"), ("--rtol", "relative to B")):
        parser.add_argument(
            flag, type=tolerance, default=0.0, metavar="X", help=f"a tolerance, {meaning}"
        )


def tolerance(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise ValueError(text)
    return float(text)


def run(arguments: argparse.Namespace) -> int:
    with Checkpoint(arguments.a) as a, Checkpoint(arguments.b) as b, Meter() as meter:
        names = list(dict.fromkeys([*a, *b]))
        alike = {n for n in names if n in a and n in b and a[n].shape == b[n].shape}
        total, done, lines = sum([a[name].nbytes for name in alike]), 0, []
        for name in names:
            found = _mismatches(a.get(name), b.get(name))
            if name in alike:
                size = a[name].nbytes

                def report(share: float, done: int = done, size: int = size) -> None:
                    meter.update(done + int(share * size), total)

                found += _compare(a, b, name, arguments, report)
                done += size
            if found:
                lines.append(f"{printable(name)}: {', '.join(found)}")
    verdict = f"Different: {len(lines)} of " if lines else "Equal: "
    print(*lines, f"{verdict}{counted(len(names))}.", sep="\n")
    return 1 if lines else 0


def _kind(info: TensorInfo) -> str:
    return printable(info.encoding or info.dtype)


def _mismatches(a: TensorInfo | None, b: TensorInfo | None) -> list[str]:
    if a is None or b is None:
        return [f"only in {'B' if a is None else 'A'}"]
    facts = (("shape", list(a.shape), list(b.shape)), ("dtype", _kind(a), _kind(b)))
    return [f"{what} {first} against {second}" for what, first, second in facts if first != second]


def _compare(
    a: Checkpoint,
    b: Checkpoint,
    name: str,
    arguments: argparse.Namespace,
    report: Callable[[float], None],
) -> list[str]:
    def largest(first: Tensor, second: Tensor, atol: float, rtol: float) -> float | None:
        """Return the largest difference, or None if all are within the tolerances."""
        worst, is_different, size = 0.0, False, len(first.storage)
        for start in range(0, size, _READ_ELEMENTS):
            x, y = (t.storage[start : start + _READ_ELEMENTS].to_numpy() for t in (first, second))
            if x.dtype != y.dtype or not np.array_equal(x.view("u1"), y.view("u1")):
                for at in range(0, len(x), _COMPARED_ELEMENTS):
                    part = slice(at, at + _COMPARED_ELEMENTS)
                    gaps, scale = _gaps(x[part], y[part])
                    is_different |= not (gaps <= atol + rtol * scale).all()
                    worst = float(np.maximum(worst, gaps.max()))
            report((start + len(x)) / size)
        return worst if is_different else None

    def lazily(file: Checkpoint, decode: bool) -> Tensor:
        dtype = "float32" if decode and file[name].encoding else None
        return file.load(dtype=dtype, names=[name], lazy=True)[name]

    is_one_encoding = a[name].encoding is not None and a[name].encoding == b[name].encoding
    if is_one_encoding and largest(lazily(a, False), lazily(b, False), 0, 0) is None:
        return []
    first, second = lazily(a, True), lazily(b, True)
    if any(f[name].encoding and t.dtype == "uint8" for f, t in ((a, first), (b, second))):
        return ["other bytes"] if is_one_encoding else []  # We cannot decode it.
    worst = largest(first, second, arguments.atol, arguments.rtol)
    return [] if worst is None else [f"largest difference {worst:.6g}"]


def _gaps(x: NDArray, y: NDArray) -> tuple[NDArray, NDArray]:
    """Return how far apart the elements are, and the size of each finite `y`. NaN equals NaN."""
    wide = np.complex128 if "c" in (x.dtype.kind, y.dtype.kind) else np.float64
    with np.errstate(all="ignore"):
        first, second = x.astype(wide), y.astype(wide)
        if x.dtype == y.dtype and x.dtype.kind in "iu":  # A float64 cannot hold all of these.
            gaps = np.maximum(x, y).astype(np.uint64) - np.minimum(x, y).astype(np.uint64)
        else:
            is_same = (first == second) | (np.isnan(first) & np.isnan(second))
            gaps = np.where(is_same, 0, np.abs(first - second))
        return gaps, np.where(np.isfinite(second), np.abs(second), 0)
