"""Our names for torch's devices and dtypes, and torch's for ours."""

from __future__ import annotations

from typing import Any

import torch

from storage_core._base import dtypes
from storage_core._base.device import Device
from storage_core._base.dtypes import DType
from storage_core.errors import InvalidArgumentError

# torch calls AMD's cards "cuda" too.
_KINDS = {"cpu": "cpu", "meta": "meta", "cuda": "rocm" if torch.version.hip else "cuda"}
_TORCH_KINDS = {ours: theirs for theirs, ours in _KINDS.items()}


def our_device(device: Any) -> Device:
    """As in torch, a number is a card, and "cuda" alone is the current one."""
    name = f"cuda:{device}" if isinstance(device, int) else str(device)
    kind, colon, index = name.partition(":")
    kind = _KINDS.get(kind, kind)
    if kind not in _TORCH_KINDS:
        raise InvalidArgumentError(
            f"We share memory with torch on cpu, cuda and meta, not on {name!r}. "
            "Load to cpu, and move it with torch."
        )
    if _TORCH_KINDS[kind] == "cuda" and not colon and torch.cuda.is_available():
        colon, index = ":", str(torch.cuda.current_device())
    return Device(kind + colon + index)


def torch_device(device: Device) -> torch.device:
    kind = _TORCH_KINDS[device.kind]
    return torch.device(kind, device.index) if kind == "cuda" else torch.device(kind)


def our_dtype(dtype: Any) -> DType | None:
    if isinstance(dtype, torch.dtype):
        dtype = str(dtype).removeprefix("torch.")
    return None if dtype is None else dtypes.resolve(dtype)


def torch_dtype(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtypes.name_of(dtype))
    return found
