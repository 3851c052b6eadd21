"""Puts test data on a device, and checks what is there."""

from __future__ import annotations

import storage_core as sc
from storage_core.testing.rules import require_bits
from storage_core.testing.samples import Array


def upload(data: Array, device: str) -> sc.Storage:
    """Copy `data` to the device. Even on cpu, the result shares no memory with it."""
    return sc.asstorage(data, device=device, copy=True)


def require_holds(holder: sc.Storage | sc.Tensor, expected: Array, rule: str) -> None:
    __tracebackhide__ = True
    require_bits(holder.to_numpy(), expected, rule)
