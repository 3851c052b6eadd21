"""Checks whose failure names the rule that was broken."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from storage_core.testing.samples import Array, with_plain_nans


def require(condition: object, rule: str, evidence: str) -> None:
    __tracebackhide__ = True
    if not condition:
        raise AssertionError(f"Broken rule: {rule}.\n{evidence}")


def require_bits(got: Array, expected: Array, rule: str, case: str = "") -> None:
    """Compare two arrays bit for bit, and report where they first differ."""
    __tracebackhide__ = True
    where = f"{case}: " if case else ""
    require(
        (got.dtype, got.shape) == (expected.dtype, expected.shape),
        rule,
        f"{where}got {got.dtype}{list(got.shape)}, expected {expected.dtype}{list(expected.shape)}",
    )
    got, expected = got.ravel(), expected.ravel()
    wrong = np.flatnonzero(got.view("uint8") != expected.view("uint8"))
    if wrong.size:
        first = wrong[0] // got.itemsize
        evidence = (
            f"{where}{wrong.size} of {got.nbytes} bytes differ, first in element {first}: "
            f"got {got[first]}, expected {expected[first]}"
        )
        require(False, rule, evidence)


def require_astype(got: Array, expected: Array, source: str) -> None:
    __tracebackhide__ = True
    require_bits(
        with_plain_nans(got),
        with_plain_nans(expected),
        "a conversion gives the same bits as astype",
        f"{source} to {expected.dtype}",
    )


@contextmanager
def require_error(rule: str, *expected: type[Exception]) -> Iterator[None]:
    __tracebackhide__ = True
    try:
        yield
    except expected:
        return
    except Exception as error:
        require(False, rule, f"it raised {error!r}")
    require(False, rule, "it raised nothing")
