"""`load` and `save`: trees of torch tensors and plain values, such as a run's whole state."""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping
from concurrent.futures import Future
from typing import Any

import numpy as np
import torch

from storage_core._base.trees import leaves
from storage_core._checkpoint import saving
from storage_core._checkpoint.checkpoint import Checkpoint
from storage_core._checkpoint.formats import nesting
from storage_core._checkpoint.formats.entries import Leaf, Repeated
from storage_core._checkpoint.sources import Location
from storage_core._checkpoint.text import quoted
from storage_core._interop.exportable import Exportable
from storage_core.errors import InvalidArgumentError, ShapeMismatchError
from storage_core.torch import _ranks
from storage_core.torch._lazy import as_torch
from storage_core.torch._names import our_device, our_dtype

_DATA = (torch.Tensor, np.ndarray, Exportable)
_ABSENT: Any = object()


def load(
    path: Location, device: Any = "cpu", dtype: Any = None, *, into: Any = None, **options: Any
) -> Any:
    """Return the tree that a checkpoint holds, with torch tensors. Nothing in the file is run.

    Args:
        path: Anything that `storage_core.load` reads.
        device: Where to, by torch's name.
        dtype: What to convert the floating tensors to.
        into: A tree like the saved one, or like a part of it. Its tensors are overwritten in
            place, a DTensor with this rank's block alone. Each value that holds no tensor is
            replaced by the saved one. No other tensor is read.
        **options: Those of `storage_core.load`.
    """
    options.pop("nested", None)
    with opened(path, options) as checkpoint:
        tree, match = checkpoint._tree(), _Match()
        if into is not None:
            if not isinstance(into, Mapping | list | tuple):
                raise InvalidArgumentError(
                    f"into must be a dict, list or tuple, not a {type(into).__name__}. "
                    "Pass a state_dict(), or use load_model."
                )
            match.add(into, tree, ())
            options = with_targets(checkpoint, match.targets, options, match.others)
        loaded = checkpoint.load(our_device(device), our_dtype(dtype), **options)
    arrays = {leaf.name for leaf in nesting.leaves_of(tree) if leaf.is_array}
    tensors: dict[str, Any] = {}
    for name, tensor in loaded.items():
        if name in arrays and name not in match.targets and tensor.device.kind != "meta":
            tensors[name] = tensor.cpu().numpy()
        elif name not in match.targets:
            tensors[name] = as_torch(tensor, bool(options.get("lazy")))
    tensors |= match.targets
    if into is not None:
        _update(into, tree, tensors)
    return nesting.filled(tree, tensors)


def save(path: Location, state: Any, **options: Any) -> Future[None] | None:
    """Write a tree of tensors and plain values as safetensors, in one commit.

    Args:
        path: A file, a folder or a URL, as for `storage_core.save`.
        state: If it holds a DTensor, `path` is a folder and every rank must call this. All return
            after the commit, or all raise.
        **options: Those of `storage_core.save`, such as `background=True`.
    """
    if any(map(_ranks.is_dtensor, leaves(state))):
        return _ranks.save_together(path, state, **options)
    return saving.save(path, state, **options)


def opened(path: Location, options: dict[str, Any]) -> Checkpoint:
    """Open a checkpoint, and leave in `options` only those that are for its `load`."""
    variant, settings = options.pop("variant", None), options.pop("storage_options", None)
    return Checkpoint(path, variant=variant, storage_options=settings)


def with_targets(
    checkpoint: Checkpoint, targets: dict[str, Any], options: dict[str, Any], others: list[str]
) -> dict[str, Any]:
    """Return the options of a load that fills `targets`, and also reads the `others`."""
    into, slices = dict(targets), dict(options.get("slices") or {})
    for name, target in targets.items():
        if not _ranks.is_dtensor(target):
            continue
        if (block := _ranks.block_of(target)) is None:
            del into[name]
            continue
        if name in checkpoint and checkpoint[name].shape != block.shape:
            raise ShapeMismatchError(
                f"Tensor {quoted(name)} has the shape {checkpoint[name].shape}, and its DTensor "
                f"has {block.shape}."
            )
        into[name], slices[name] = block.data, _ranks.index_of(block)
    return {"names": [*into, *others], **options, "into": into or None, "slices": slices}


class _Match:
    """Pairs the nodes of `into` with the saved ones, before anything is read.

    Attributes:
        targets: The caller's memory for each name.
        others: The names of the tensors in the saved values that replace the caller's.
    """

    def __init__(self) -> None:
        self.targets: dict[str, Any] = {}
        self.others: list[str] = []

    def add(self, node: Any, saved: Any, path: tuple[object, ...]) -> None:
        name = ".".join(map(str, path))
        if isinstance(node, _DATA):
            self.targets[saved.name if type(saved) in (Leaf, Repeated) else name] = node
        elif not path or _holds_data(node):
            for key, child in _children(node):
                self.add(child, _child(saved, key), (*path, key))
        elif saved is _ABSENT:
            raise InvalidArgumentError(f"The checkpoint has no {quoted(name)}, which `into` has.")
        else:
            self.others += [leaf.name for leaf in nesting.leaves_of(saved)]


def _update(node: Any, saved: Any, tensors: dict[str, Any]) -> Any:
    """Put the saved values into a branch of `into`, and return it or, if it is frozen, a copy."""
    values = {}
    for key, child in _children(node):
        mine = _child(saved, key)
        if isinstance(child, _DATA):
            values[key] = child
        elif _holds_data(child):
            values[key] = _update(child, mine, tensors)
        else:
            names = [leaf.name for leaf in nesting.leaves_of(mine) if leaf.name in tensors]
            values[key] = nesting.filled(mine, {name: tensors[name] for name in names})
    if not isinstance(node, MutableMapping | list):
        return getattr(node, "_make", tuple)(values.values()) if isinstance(node, tuple) else values
    for key, value in values.items():
        node[key] = value
    return node


def _holds_data(node: Any) -> bool:
    return any(isinstance(leaf, _DATA) for leaf in leaves(node))


def _children(node: Any) -> list[tuple[Any, Any]]:
    return list(node.items() if isinstance(node, Mapping) else enumerate(node))


def _child(saved: Any, key: Any) -> Any:
    if type(saved) is dict:  # A distributed checkpoint has made text of every key.
        return saved.get(key, saved.get(str(key), _ABSENT))
    is_there = type(saved) in (list, tuple) and type(key) is int and 0 <= key < len(saved)
    return saved[key] if is_there else _ABSENT
