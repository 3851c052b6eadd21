"""Compares loaded tensors with their files: NumPy converts, and little is on the host at a time."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from storage_core._api.tensor import Tensor
from storage_core._base import layout
from storage_core._base.dtypes import NDArray
from storage_core._checkpoint import scales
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
    is_converted_fp8 = scales.is_fp8(info.dtype) and tensor.dtype != info.dtype
    scale = scales.scale_of(file._shards, name) if is_converted_fp8 else None
    grid = None if scale is None else file.load(names=scale.name)[scale.name].numpy()
    for key in keys:
        slices = {name: key} if key else None
        stored = file.load("cpu", "float32" if is_decoded else None, names=name, slices=slices)
        expected = stored[name].numpy()
        if scale is not None and grid is not None:
            expected = _times_scales(expected, key, grid, scale.block)
        if not _agree(tensor[key].to_numpy(), expected, is_computed=scale is not None):
            return False
    return True


def _times_scales(
    codes: NDArray, key: tuple[slice, ...], grid: NDArray, block: layout.Axes
) -> NDArray:
    """Look each element's scale up by its index, which is not how the decoder finds it."""
    grid = grid.reshape((*grid.shape, *[1] * codes.ndim)[: codes.ndim])
    cells = [np.arange(s.start, s.stop) // size for s, size in zip(key, block, strict=True)]
    factors = grid[np.ix_(*cells)]
    if factors.dtype == np.uint8:
        factors = np.where(factors == 255, np.nan, 2.0 ** (factors.astype(np.float64) - 127))
    with np.errstate(all="ignore"):
        return np.asarray(codes.astype(np.float32) * factors.astype(np.float32))


def _key(index: layout.Axes, lengths: layout.Axes) -> tuple[slice, ...]:
    return tuple(slice(first, first + n) for first, n in zip(index, lengths, strict=True))


def _agree(got: NDArray, stored: NDArray, *, is_computed: bool) -> bool:
    if got.shape != stored.shape:
        return False
    if got.dtype == stored.dtype and not is_computed:
        return got.tobytes() == stored.tobytes()
    with np.errstate(all="ignore"):
        expected = stored.astype(got.dtype)
        # A conversion may give a NaN any payload.
        numbers = ~(np.isnan(got) & np.isnan(expected))
    return bool(got[numbers].tobytes() == expected[numbers].tobytes())
