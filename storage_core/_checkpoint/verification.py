"""Compares loaded tensors with their files: NumPy converts, and little is on the host at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

import numpy as np

from storage_core._api.tensor import Tensor
from storage_core._base import layout
from storage_core._base.dtypes import NDArray
from storage_core._checkpoint import fp4, scales
from storage_core._checkpoint.checkpoint import Checkpoint
from storage_core._checkpoint.scales import Scale
from storage_core.errors import InvalidArgumentError

_CHUNK_ELEMENTS = 1 << 22


def differences(file: Checkpoint, tensors: Mapping[str, Tensor]) -> Iterator[str]:
    """Yield the name of each tensor that is not what NumPy makes of a second read of the file."""
    for name, tensor in tensors.items():
        if not _matches(file, name, tensor):
            yield name


def _matches(file: Checkpoint, name: str, tensor: Tensor) -> bool:
    name = fp4.stored_name(file._shards, name)
    entry, scale = file._shards.entry(name), None
    is_changed = tensor.dtype != (entry.dtype or np.uint8)
    if is_changed and scales.is_fp8(entry.dtype):
        scale = scales.scale_of(file._shards, name)
    elif is_changed and fp4.may_hold_codes(entry):
        scale = fp4.scale_of(file._shards, name)
    is_fp4 = scale is not None and not scales.is_fp8(entry.dtype)
    shape = tensor.shape if is_fp4 else entry.shape
    if entry.encoding is None and not is_fp4:
        keys = [_key(*piece) for piece in layout.pieces(shape, _CHUNK_ELEMENTS)]
    elif tensor.ndim == len(shape) > 1:  # The rows of an encoded tensor cannot be cut.
        rows = max(_CHUNK_ELEMENTS // max(shape[-1], 1), 1)
        keys = [_key(*piece) for piece in layout.pieces(shape[:-1], rows)]
    else:
        keys = [()]
    grids = file.load(names=[s.name for s in (scale, scale.second) if s]) if scale else {}
    for key in keys:
        slices = {name: key} if key else None
        expected = file.load(names=name, slices=slices)[name].numpy()
        if scale is not None:
            if is_fp4:
                expected, key = _unpacked(expected, len(key)), (*key, slice(0, shape[-1]))
            with np.errstate(all="ignore"):
                expected = np.asarray(expected.astype(np.float32) * _factors(scale, grids, key))
        elif is_changed and entry.encoding is not None and entry.encoding.decoder is not None:
            try:
                values = entry.encoding.decoder()(expected.ravel())
                expected = values.reshape(*expected.shape[:-1], shape[-1])
            except InvalidArgumentError:  # Without the gguf package, only the kernels can decode.
                expected = file.load("cpu", "float32", names=name, slices=slices)[name].numpy()
        if not _agree(tensor[key].to_numpy(), expected, is_computed=scale is not None):
            return False
    return True


def _unpacked(pairs: NDArray, outer_axes: int) -> NDArray:
    """Work out each E2M1 value from its bits, which is not how the decoder finds it."""
    codes = np.stack([pairs & 15, pairs >> 4], axis=-1)
    exponent, fraction = codes >> 1 & 3, (codes & 1) * np.float32(0.5)
    size = np.where(exponent == 0, fraction, (1 + fraction) * (1 << exponent) / 2)
    shape = (*codes.shape[:outer_axes], math.prod(codes.shape[outer_axes:]))
    return np.where(codes & 8, -size, size).reshape(shape)


def _factors(scale: Scale, grids: Mapping[str, Tensor], key: tuple[slice, ...]) -> NDArray:
    """Look each element's scale up by its index, which is not how the decoder finds it."""
    grid = grids[scale.name].numpy()
    grid = grid.reshape((*grid.shape, *[1] * len(key))[: len(key)])
    cells = [np.arange(s.start, s.stop) // size for s, size in zip(key, scale.block, strict=True)]
    factors: NDArray = grid[np.ix_(*cells)]
    if factors.dtype == np.uint8:
        factors = np.where(factors == 255, np.nan, 2.0 ** (factors.astype(np.float64) - 127))
    factors = factors.astype(np.float32)
    if scale.second is None:
        return factors
    apply = np.divide if scale.second.name.endswith(scales.DIVISOR) else np.multiply
    return np.asarray(apply(factors, _factors(scale.second, grids, key)))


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
