"""Which tensors are the scales of quantized weights, and which elements each value scales.

No format records this, so it is told from names, shapes and `config.json`, or else refused.
"""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from storage_core._base import dtypes, layout
from storage_core._base.dtypes import DType
from storage_core._base.layout import Axes
from storage_core._checkpoint.formats.entries import Entry, ScaledAxis, Scaling, are_sizes
from storage_core._checkpoint.shards import Shards
from storage_core._checkpoint.text import printable, quoted
from storage_core.errors import FileFormatError

EXPONENTS = "float8_e8m0fnu"

# How the name of an fp8 weight ends, and that of the scale which multiplies it.
_ENDINGS = (("", "_scale_inv"), ("", "_scale"), ("weight", "scale_weight"), (".weight", ".scale"))
# ModelOpt multiplies NVFP4's scales by a second one, and compressed-tensors divides them.
DIVISOR = "_global_scale"
SECOND_SCALES = ("_scale_2", DIVISOR)
_USUAL_BLOCK, _MX_BLOCK = (128, 128), (1, 32)

_SCALE_WORD = re.compile("scale|SCB|absmax|quant_map|zero")
_ONLY_FOR_SCALES = ("weight_scale_inv", "weight_scale", "scale_weight")
# The scales of the key and value cache belong to the attention module, above its projections.
_CACHE_SCALE = re.compile("(q|k|v|kv|prob)_scale")
_WEIGHTS = ("weight", "qweight", "weight_packed", "weight_blocks", "weight.blocks", "blocks")


class Scale(NamedTuple):
    """The tensor `name`, each value of which multiplies a `block` of a weight.

    Attributes:
        second: The scale of its own values.
    """

    name: str
    block: Axes
    second: Scale | None = None


def is_fp8(dtype: DType | None) -> bool:
    if dtype is None or dtype.itemsize > 1:
        return False
    return dtypes.is_floating(dtype) and dtypes.name_of(dtype) != EXPONENTS


def is_scale(shards: Shards, name: str) -> bool:
    """Say whether a tensor belongs to a quantized weight, of a scheme that we decode or not."""
    leaf = name.rpartition(".")[2]
    if not _SCALE_WORD.search(leaf):
        return False
    module = name.removesuffix(leaf)
    if shards.has(f"{module}absmax"):  # bitsandbytes, whose weight may have any dtype.
        return True
    modules = (module, f"{module}o_proj.") if _CACHE_SCALE.fullmatch(leaf) else (module,)
    stems = [module + leaf[: mark.start()] for mark in re.finditer("_", leaf[:256])]
    owners = [module[:-1], *stems, *(f"{stem}_blocks" for stem in stems)]
    owners += [each + weight for each in modules for weight in _WEIGHTS]
    stored = [shards.entry(owner).dtype for owner in owners if shards.has(owner)]
    if not stored:  # A shard that is loaded alone may lack the weight.
        return leaf in _ONLY_FOR_SCALES
    return any(dtype is None or dtype.kind in "iu" or is_fp8(dtype) for dtype in stored)


def scale_names(weight: str) -> list[str]:
    """Return the names that a weight's scale may have."""
    return [weight.removesuffix(old) + new for old, new in _ENDINGS if weight.endswith(old)]


def require_none_left_out(shards: Shards, weight: str, names: list[str]) -> None:
    if lost := shards.left_out(names, weight):
        raise refusal(
            shards,
            weight,
            f"its scale {quoted(lost)} is not among these tensors. Name a whole checkpoint whose "
            "index lists both",
        )


def scale_name(shards: Shards, weight: str) -> str | None:
    """Return the name of an fp8 weight's scale, if it has one."""
    names = scale_names(weight)
    seconds = [weight + ending for ending in SECOND_SCALES]
    found = [name for name in names + seconds if shards.has(name)]
    if len(found) > 1 or (found and found[0] in seconds):
        raise refusal(shards, weight, f"we cannot tell how the scales {quoted(found)} apply")
    if not found:
        require_none_left_out(shards, weight, names)
    return found[0] if found else None


def scale_of(shards: Shards, weight: str) -> Scale | None:
    """Return the scale of an fp8 weight, if it has one."""
    if (name := scale_name(shards, weight)) is None:
        return None
    shape, scale = shards.entry(weight).shape, shards.entry(name)
    if scale.dtype is None or not (dtypes.is_floating(scale.dtype) or scale.dtype == "uint8"):
        raise refusal(shards, weight, f"its scale {quoted(name)} is neither floating nor uint8")
    if (block := block_of_whole_axes(shape, scale.shape)) is not None:
        return Scale(name, block)
    if len(shape) == len(scale.shape):
        usual = {_USUAL_BLOCK, _MX_BLOCK} if scale.dtype.itemsize == 1 else {_USUAL_BLOCK}
        blocks = [(1,) * (len(shape) - 2) + b for b in _stated_blocks(shards.config()) or usual]
        fitting = [block for block in blocks if grid_shape(shape, block) == scale.shape]
        if len(fitting) == 1:
            return Scale(name, fitting[0])
    raise refusal(
        shards,
        weight,
        f"it has the shape {shape}, and its scale {quoted(name)} of shape {scale.shape} is not one "
        "for the tensor, for each row, or for each block. Blocks are 128 by 128, unless a "
        "config.json beside the file gives quantization_config.weight_block_size",
    )


def block_of_whole_axes(shape: Axes, scale_shape: Axes) -> Axes | None:
    """Return the block of a scale that has, along each axis, one value or one for each index."""
    axes = list(zip(_on_axes(scale_shape, len(shape), 1), shape, strict=True))
    if set(scale_shape[len(shape) :]) <= {1} and all(n in (1, length) for n, length in axes):
        return tuple(max(length, 1) if n == 1 else 1 for n, length in axes)
    return None


def scaled(shards: Shards, weight: str, scale: Scale, entry: Entry | None = None) -> Entry:
    """Describe a whole weight so that reading it, or any slice of it, decodes it.

    `entry` gives its elements, if they are not those that the file lists.
    """
    entry = entry or shards.entry(weight)
    return entry._replace(scaling=_scaling(shards, weight, scale, entry))


def _scaling(shards: Shards, weight: str, scale: Scale, entry: Entry) -> Scaling:
    grid = shards.entry(scale.name)
    strides = entry.strides or layout.c_strides(entry.shape)
    steps = _on_axes(grid.strides or layout.c_strides(grid.shape), len(strides), 0)
    axes, span = list[ScaledAxis](), 1
    for stride, length, block, step in sorted(
        zip(strides, entry.shape, scale.block, steps, strict=True)
    ):
        if length > 1 and entry.nbytes:
            if stride < span:
                cause = f"it repeats its elements, so we cannot apply {quoted(scale.name)}"
                raise refusal(shards, weight, cause)
            axes.insert(0, ScaledAxis(stride, block, step))
            span += stride * (length - 1)
    second = None if scale.second is None else _scaling(shards, weight, scale.second, entry)
    return Scaling(grid, entry.start, tuple(axes), second, scale.name.endswith(DIVISOR))


def _on_axes(values: Axes, count: int, filler: int) -> Axes:
    return (*values, *[filler] * count)[:count]


def grid_shape(shape: Axes, block: Axes) -> Axes | None:
    if len(shape) != len(block):
        return None
    return tuple(-(-length // size) for length, size in zip(shape, block, strict=True))


def _stated_blocks(config: Any) -> set[Axes]:
    """Return the shapes of block that transformers' or compressed-tensors' settings name."""
    stated = []
    for model in (config, _member(config, "text_config")):
        settings = _member(model, "quantization_config")
        stated.append(_member(settings, "weight_block_size"))
        groups = _member(settings, "config_groups")
        for group in groups.values() if isinstance(groups, dict) else ():
            weights = _member(group, "weights")
            stated += [_member(weights, "block_structure"), [1, _member(weights, "group_size")]]
    return {tuple(b) for b in stated if are_sizes(b, 2) and len(b) == 2 and all(b)}


def _member(value: Any, key: str) -> Any:
    return value.get(key) if isinstance(value, dict) else None


def refusal(shards: Shards, weight: str, cause: str) -> FileFormatError:
    return FileFormatError(
        f"{printable(shards.name)}: tensor {quoted(weight)} cannot be decoded: {cause}. "
        "Without a dtype it loads as stored."
    )
