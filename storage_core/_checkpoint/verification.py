"""Compares loaded tensors with their files: NumPy converts, and little is on the host at a time."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from storage_core._api.tensor import Tensor
from storage_core._base import layout
from storage_core._base.dtypes import NDArray
from storage_core._checkpoint.checkpoint import Checkpoint

_CHUNK_ELEMENTS = 1 << 22


def differences(file: Checkpoint, tensors: Mapping[str, Tensor]) -> Iterator[str]:
    """Yield the name of each tensor that is not what NumPy makes of a second read of the file."""
    for name, tensor in tensors.items():
        if not _matches(file, name, tensor):
            yield name


def _matches(file: Checkpoint, name: str, tensor: Tensor) -> bool:
    info = file[name]
    is_decoded = info.encoding is not None and tensor.dtype != np.uint8
    if info.encoding is None:
        keys = [_key(*piece) for piece in layout.pieces(info.shape, _CHUNK_ELEMENTS)]
    elif tensor.ndim == len(info.shape) > 1:  # The rows of an encoded tensor cannot be cut.
        rows = max(_CHUNK_ELEMENTS // max(info.shape[-1], 1), 1)
        keys = [_key(*piece) for piece in layout.pieces(info.shape[:-1], rows)]
    else:
        keys = [()]
    for key in keys:
        slices = {name: key} if key else None
        stored = file.load("cpu", "float32" if is_decoded else None, names=name, slices=slices)
        if not _agree(tensor[key].to_numpy(), stored[name].numpy()):
            return False
    return True


def _key(index: layout.Axes, lengths: layout.Axes) -> tuple[slice, ...]:
    return tuple(slice(first, first + n) for first, n in zip(index, lengths, strict=True))


def _agree(got: NDArray, stored: NDArray) -> bool:
    if got.shape != stored.shape:
        return False
    if got.dtype == stored.dtype:
        return got.tobytes() == stored.tobytes()
    with np.errstate(all="ignore"):
        expected = stored.astype(got.dtype)
        # A conversion may give a NaN any payload.
        numbers = ~(np.isnan(got) & np.isnan(expected))
    return bool(got[numbers].tobytes() == expected[numbers].tobytes())
