"""Checks whose failure names the rule that was broken."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

import storage_core as sc
from storage_core.testing.samples import Array, with_plain_nans

__tracebackhide__ = True


def require(condition: object, rule: str, evidence: str) -> None:
    if not condition:
        raise AssertionError(f"Broken rule: {rule}.\n{evidence}")


def require_bits(got: Array, expected: Array, rule: str, case: str = "") -> None:
    """Compare two arrays bit for bit, and report where they first differ."""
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


def require_holds(holder: sc.Storage | sc.Tensor, expected: Array, rule: str) -> None:
    require_bits(holder.to_numpy(), expected, rule)


def require_astype(got: Array, expected: Array, source: str) -> None:
    rule, case = "a conversion gives the same bits as astype", f"{source} to {expected.dtype}"
    require_bits(with_plain_nans(got), with_plain_nans(expected), rule, case)


@contextmanager
def require_error(rule: str, *expected: type[Exception]) -> Iterator[None]:
    try:
        yield
    except expected:
        return
    except Exception as error:
        require(False, rule, f"it raised {error!r}")
    require(False, rule, "it raised nothing")
