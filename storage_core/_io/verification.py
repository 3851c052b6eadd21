"""Compares loaded tensors with their files, by another route than the one that loaded them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from storage_core._base.dtypes import NDArray
from storage_core._io.checkpoint import Stored, open_checkpoint
from storage_core._io.paths import PathLike
from storage_core._tensor import Tensor

_CHUNK_ELEMENTS = 1 << 20


def differences(path: PathLike, tensors: Mapping[str, Tensor]) -> Iterator[str]:
    """Yield the name of each tensor that is not what NumPy makes of the checkpoint's bytes."""
    with open_checkpoint(path, tensors) as found:
        for stored in found:
            if not _matches(tensors[stored.entry.name], stored):
                yield stored.entry.name


def _matches(tensor: Tensor, stored: Stored) -> bool:
    file, entry = stored
    if tensor.shape != entry.shape:
        return False
    flat = tensor.reshape(tensor.size)
    for first in range(0, tensor.size, _CHUNK_ELEMENTS):
        got = flat[first : first + _CHUNK_ELEMENTS].to_numpy()
        expected = np.empty(len(got), entry.dtype)
        file.read_into([expected.view(np.uint8).data], entry.start + first * entry.dtype.itemsize)
        if not _agree(got, expected):
            return False
    return True


def _agree(got: NDArray, stored: NDArray) -> bool:
    if got.dtype == stored.dtype:
        return got.tobytes() == stored.tobytes()
    with np.errstate(all="ignore"):
        expected = stored.astype(got.dtype)
        # A conversion may give a NaN any payload.
        numbers = ~(np.isnan(got) & np.isnan(expected))
    return bool(got[numbers].tobytes() == expected[numbers].tobytes())
