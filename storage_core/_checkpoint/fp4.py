"""Tells MXFP4 and NVFP4 weights from the other tensors that are stored as bytes.

Both keep two E2M1 codes in a byte, the low nibble first, and a scale for each block of a row.
"""

from __future__ import annotations

from storage_core._base import dtypes, layout
from storage_core._checkpoint import scales
from storage_core._checkpoint.formats.entries import FP4, Entry
from storage_core._checkpoint.scales import Scale, refusal
from storage_core._checkpoint.shards import Shards
from storage_core._checkpoint.text import quoted

# What is added to the name of a plain weight for its codes, and for their scales.
_ENDINGS = {"_blocks": "_scales", ".blocks": ".scales", "_packed": "_scale"}
_MX_BLOCK, _NV_BLOCK = 32, 16


def may_hold_codes(entry: Entry) -> bool:
    return entry.encoding is FP4 or (entry.dtype is not None and entry.dtype == "uint8")


def plain_name(stored: str) -> str:
    """Return the name under which a weight comes back once it is decoded."""
    return stored.removesuffix(_ending(stored))


def stored_name(shards: Shards, name: str) -> str:
    """Return the name of the codes that a plain weight may be stored as, or else `name`."""
    names = [name, *(name + ending for ending in _ENDINGS)]
    return next(filter(shards.has, names), name)


def scale_of(shards: Shards, weight: str) -> Scale | None:
    """Return the scale of a tensor that `may_hold_codes`, if it is an FP4 weight."""
    codes, plain, ending = shards.entry(weight), plain_name(weight), _ending(weight)
    names = [plain + _ENDINGS[ending]] if ending else scales.scale_names(weight)
    seconds = [plain + each for each in scales.SECOND_SCALES]
    found, second = list(filter(shards.has, names)), list(filter(shards.has, seconds))
    if not found:
        if ending or second or codes.encoding:
            scales.require_none_left_out(shards, weight, names)
        return None
    name, grid = found[0], shards.entry(found[0])
    is_divided = any(each.endswith(scales.DIVISOR) for each in second)
    if grid.dtype is None or not (grid.dtype.itemsize == 1 or codes.encoding or is_divided):
        return None  # Bytes with wide scales are integer codes, such as AWQ's.
    if len(found) > 1 or len(second) > 1:
        cause = f"we cannot tell how the scales {quoted(found + second)} apply"
        raise refusal(shards, weight, cause)
    if _is_from_comfy(shards, weight):
        cause = f"ComfyUI keeps its codes, and their scale {quoted(name)}, in an order of its own"
        raise refusal(shards, weight, cause)
    if ending and (stored_name(shards, plain) != weight):
        cause = f"it and its scale {quoted(name)} would take the name of {quoted(plain)}"
        raise refusal(shards, weight, cause)

    is_mx = dtypes.name_of(grid.dtype) in ("uint8", scales.EXPONENTS)
    block = _MX_BLOCK if is_mx else _NV_BLOCK
    if not is_mx and not second:
        scales.require_none_left_out(shards, weight, seconds)
    whole = elements_of(codes, weight)
    is_complete = not second if is_mx else dtypes.is_floating(grid.dtype) and bool(second)
    if whole and is_complete:
        blocks = (*[1] * (len(whole.shape) - 1), block)
        if scales.grid_shape(whole.shape, blocks) == grid.shape:
            return Scale(name, blocks, _second(shards, weight, whole, *second) if second else None)
    raise refusal(
        shards,
        weight,
        f"it has the shape {codes.shape}, and its scale {quoted(name)} is {grid.dtype} of shape "
        f"{grid.shape}. MXFP4 has an exponent for each {_MX_BLOCK} elements of a row. NVFP4 has a "
        f"float for each {_NV_BLOCK}, and one of {quoted(seconds)}",
    )


def elements_of(codes: Entry, weight: str) -> Entry | None:
    """Describe bytes as the elements that they hold, unless their rows are not unbroken."""
    shape = codes.shape
    if codes.encoding is not None:
        return codes if shape and shape[-1] % 2 == 0 else None
    strides = codes.strides or layout.c_strides(shape)
    inner = 2 if _ending(weight).endswith("blocks") else 1
    if len(shape) < inner or (inner == 2 and shape[-1] != _MX_BLOCK // 2):
        return None
    row, steps = layout.simplify(shape[-inner:], strides[-inner:])
    if codes.nbytes and steps not in ((), (1,)):
        return None
    length = 2 * (row[0] if row else 1) if all(shape[-inner:]) else 0
    return codes._replace(
        dtype=None,
        encoding=FP4,
        shape=(*shape[:-inner], length),
        strides=(*(2 * stride for stride in strides[:-inner]), 1),
    )


def _second(shards: Shards, weight: str, whole: Entry, name: str) -> Scale:
    """Return the scale of a weight's scales: one for all, or one for each expert or row."""
    entry = shards.entry(name)
    block = scales.block_of_whole_axes(whole.shape, entry.shape)
    is_float = entry.dtype is not None and dtypes.is_floating(entry.dtype)
    if block is None or not is_float or block[-1] < whole.shape[-1]:
        cause = f"its scale {quoted(name)} is not a float for the tensor, each expert or each row"
        raise refusal(shards, weight, cause)
    return Scale(name, block)


def _ending(stored: str) -> str:
    return next(filter(stored.endswith, _ENDINGS), "")


def _is_from_comfy(shards: Shards, weight: str) -> bool:
    """Its names and shapes are ModelOpt's, but it swaps the nibbles and tiles the scales."""
    marker = weight.removesuffix("weight") + "comfy_quant"
    return shards.has(marker) or "_quantization_metadata" in shards.metadata_keys(weight)
