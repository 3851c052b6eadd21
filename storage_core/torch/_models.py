"""`load_model`: matches a checkpoint's names to a module's, and only then changes the module."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import torch

from storage_core._api.creation import empty
from storage_core._checkpoint import fp4
from storage_core._checkpoint.checkpoint import Checkpoint
from storage_core._checkpoint.formats import nesting
from storage_core._checkpoint.formats.entries import Leaf
from storage_core._checkpoint.quantized import Quantized
from storage_core._checkpoint.sources import Location
from storage_core._checkpoint.text import quoted
from storage_core.errors import DTypeMismatchError, InvalidArgumentError, ShapeMismatchError
from storage_core.torch import _ranks
from storage_core.torch._lazy import as_torch
from storage_core.torch._names import our_device, our_dtype
from storage_core.torch._states import opened, with_targets

Rename = Callable[[str], str | None] | Mapping[str, str | None]


class Unmatched(NamedTuple):
    """The names that only the model has, and those that only the checkpoint has."""

    missing: list[str]
    unexpected: list[str]


def load_model(
    model: torch.nn.Module,
    path: Location,
    *,
    device: Any = None,
    dtype: Any = None,
    strict: bool = True,
    rename: Rename | None = None,
    lazy: bool = False,
    **options: Any,
) -> Unmatched:
    """Fill a module's parameters and buffers, and return `(missing, unexpected)` names.

    One that has memory is overwritten in place. One on meta is replaced, and tied ones stay tied.

    Args:
        model: Any module.
        path: Anything that `storage_core.load` reads.
        device: Where those that are replaced go. None is their own device, or cpu for meta.
        dtype: What the floating ones that are replaced become. None is their own dtype.
        strict: Raise, before any write, if a name is missing or unexpected.
        rename: A function or a dict that gives the model's name for one in the checkpoint, or None
            to skip it.
        lazy: Replace them all by tensors that stay in the checkpoint, and are in memory only as
            far as `set_limit(device, ..., spill=True)` allows.
        **options: Those of `storage_core.load`.
    """
    if not isinstance(model, torch.nn.Module):
        raise InvalidArgumentError(f"model must be a torch.nn.Module, not {quoted(model)}.")
    device, dtype = None if device is None else our_device(device), our_dtype(dtype)
    state = model.state_dict(keep_vars=True)
    # A buffer that is not persistent needs values too, if it was made on meta.
    unsaved = {name: t for name, t in model.named_buffers() if t.is_meta and name not in state}
    state |= unsaved
    owned = {id(tensor) for tensor in itertools.chain(model.parameters(), model.buffers())}

    def wanted(tensor: torch.Tensor) -> Any:
        is_cast = dtype is not None and tensor.is_floating_point() and (lazy or tensor.is_meta)
        return dtype if is_cast else our_dtype(tensor.dtype)

    with opened(path, options) as checkpoint:
        sources, unexpected = _match(checkpoint, state, rename)
        # Of tied names the last counts, as in torch.
        last = {_memory_of(state[n]): n for n in state if n in sources and id(state[n]) in owned}
        targets = {sources[name]: state[name] for name in last.values()}
        used = _names_read(checkpoint, {name: wanted(t) for name, t in targets.items()})
        missing = [n for n, t in state.items() if n not in sources and _memory_of(t) not in last]
        result = Unmatched(missing, [new for old, new in unexpected.items() if old not in used])
        if strict and any(result):
            raise _mismatch(result, unsaved)

        groups: dict[Any, dict[str, Any]] = defaultdict(dict)
        for name, tensor in list(targets.items()):
            if lazy or tensor.is_meta:
                place = device or our_device("cpu" if tensor.is_meta else tensor.device)
                cast = wanted(tensor) if tensor.is_floating_point() else None
                groups[place, cast][name] = targets.pop(name)
        new = {}
        for (place, cast), olds in groups.items():
            slices = with_targets(checkpoint, olds, options, [])["slices"]
            settings: Any = options | {"names": list(olds), "slices": slices, "lazy": lazy}
            for name, tensor in checkpoint.load(place, cast, **settings).items():
                new[_memory_of(olds[name])] = _like(olds[name], as_torch(tensor, lazy), name)
        others = {n: sources[n] for n in state if n in sources and id(state[n]) not in owned}
        extra = _read_values(checkpoint, others) if others else {}
        checkpoint.load(**with_targets(checkpoint, targets, options, []))
    _replace(model, new)
    if extra:
        model.load_state_dict(extra, strict=False)
    return result


def _match(
    checkpoint: Checkpoint, state: dict[str, Any], rename: Rename | None
) -> tuple[dict[str, str], dict[str, str]]:
    """Return the checkpoint's name for each of the model's, and the new names of the rest."""
    if not (rename is None or callable(rename) or isinstance(rename, Mapping)):
        raise InvalidArgumentError(f"rename must be a function or a dict, not {quoted(rename)}.")
    names, sources, unexpected = list(checkpoint), dict[str, str](), {}
    if (
        any(name.endswith("_extra_state") for name in state)
        and type(tree := checkpoint._tree()) is dict
    ):
        whole = [key for key in tree if str(key).endswith("_extra_state")]
        parts = {leaf.name for key in whole for leaf in nesting.leaves_of(tree[key])}
        names = [*(name for name in names if name not in parts and name not in whole), *whole]
    for old in names:
        new = rename(old) if callable(rename) else (rename or {}).get(old, old)
        if new is None:
            continue
        if (
            new not in state
            and fp4.plain_name(new) in state
            and fp4.plain_name(old) not in checkpoint
        ):
            old, new = fp4.plain_name(old), fp4.plain_name(new)
        if new not in state:
            unexpected[old] = new
        elif sources.setdefault(new, old) != old:
            raise InvalidArgumentError(
                f"rename gives {quoted(new)} for both {quoted(sources[new])} and {quoted(old)}."
            )
    return sources, unexpected


def _names_read(checkpoint: Checkpoint, dtypes: dict[str, Any]) -> set[str]:
    """Return the names that are read for these, which include the scales that decode them."""
    stand_ins = {dtype: empty(0, dtype, "meta")._view for dtype in set(dtypes.values())}
    given = {name: stand_ins[dtype] for name, dtype in dtypes.items()}
    quantized = Quantized(checkpoint._shards, None, given)
    return set(quantized.stored_names(quantized.entries(list(given))))


def _read_values(checkpoint: Checkpoint, sources: dict[str, str]) -> dict[str, Any]:
    """Read what only the module knows how to take, such as its extra state."""
    tree = checkpoint._tree()
    top = tree if type(tree) is dict else {}
    saved = {new: top.get(old, Leaf(old)) for new, old in sources.items()}
    loaded = checkpoint.load(names=[leaf.name for leaf in nesting.leaves_of(saved)])
    values: dict[str, Any] = nesting.filled(saved, {n: as_torch(t) for n, t in loaded.items()})
    return values


def _memory_of(tensor: Any) -> Hashable:
    """Return a key that is equal for tied tensors, also on meta."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
        return id(tensor)
    storage = tensor.untyped_storage()._cdata
    return storage, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _like(old: Any, new: torch.Tensor, name: str) -> torch.Tensor:
    """Check that `new` can take the place of `old`, whose block it is if that is a DTensor."""
    is_block = _ranks.is_dtensor(old)
    if new.shape != (shape := (old._local_tensor if is_block else old).shape):
        raise ShapeMismatchError(
            f"Tensor {quoted(name)} has the shape {tuple(new.shape)}, and the model's has "
            f"{tuple(shape)}."
        )
    if new.dtype != old.dtype and not (new.is_floating_point() and old.is_floating_point()):
        raise DTypeMismatchError(
            f"Tensor {quoted(name)} is {new.dtype}, and the model's is {old.dtype}. "
            "Only floats convert.",
            our_dtype(old.dtype),
            our_dtype(new.dtype),
        )
    if is_block:
        new = old.from_local(
            new, old.device_mesh, old.placements, shape=old.shape, stride=old.stride()
        )
    return new


def _replace(model: torch.nn.Module, new: dict[Hashable, torch.Tensor]) -> None:
    """Put the new tensors in every place that an old one has. One object stays one object."""
    places = [
        (module, name, old)
        for module in model.modules()
        for name, old in (module._parameters | module._buffers).items()
        if old is not None
    ]
    made: dict[int, torch.Tensor] = {}
    for module, name, old in places:
        if (tensor := new.get(_memory_of(old))) is None:
            continue
        if id(old) not in made:
            if isinstance(old, torch.nn.Parameter):
                tensor = torch.nn.Parameter(tensor, old.requires_grad)
            vars(tensor).update(vars(old) | vars(tensor))
            made[id(old)] = tensor
        setattr(module, name, made[id(old)])


def _mismatch(names: Unmatched, unsaved: dict[str, Any]) -> InvalidArgumentError:
    def some(listed: list[str]) -> str:
        more = f" and {len(listed) - 5} more" if len(listed) > 5 else ""
        return ", ".join(map(quoted, listed[:5])) + more

    text = ""
    if lacking := [name for name in names.missing if name not in unsaved]:
        text += f"The checkpoint lacks {some(lacking)}. "
    if names.unexpected:
        text += f"The model lacks {some(names.unexpected)}. "
    if text:
        text += "Match the names with rename=, or pass strict=False. "
    if computed := [name for name in names.missing if name in unsaved]:
        text += (
            f"No checkpoint holds the buffer {some(computed)}, which is on meta. Build the model "
            "under accelerate.init_empty_weights(), which leaves buffers their values."
        )
    return InvalidArgumentError(text.rstrip())
