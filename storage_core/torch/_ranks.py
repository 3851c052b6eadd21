"""DTensors: which block a rank has, and how all the ranks save theirs in one commit.

Every step that can fail on one rank ends in an exchange of outcomes, so no rank waits for one that
has raised.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from storage_core._checkpoint import running
from storage_core._checkpoint.formats.tree_record import flatten
from storage_core._checkpoint.parts import commit_parts, save_parts
from storage_core._checkpoint.writing import Part
from storage_core.errors import InvalidArgumentError, StorageError

T = TypeVar("T")


def is_dtensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def block_of(tensor: Any) -> Part | None:
    """Return this rank's block of a DTensor, or None if the rank is not in its mesh."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    mesh, placements, local = tensor.device_mesh, tensor.placements, tensor._local_tensor
    if mesh.get_coordinate() is None:
        return None
    shape, offset = compute_local_shape_and_global_offset(tensor.shape, mesh, placements)
    if any(each.is_partial() for each in placements) or local.shape != shape or _has_gaps(tensor):
        raise InvalidArgumentError(
            f"A DTensor of shape {tuple(tensor.shape)} that is placed as {placements} does not "
            "have one block of its values on each rank. Redistribute it to Shard or Replicate."
        )
    return Part(local, tuple(tensor.shape), offset if local.numel() else (0,) * local.dim())


def _has_gaps(tensor: Any) -> bool:
    """A strided shard is one block only together with the right other shards of its axis."""
    mesh, placements = tensor.device_mesh, tensor.placements
    for axis in {each.dim for each in placements if hasattr(each, "split_factor")}:
        places = torch.arange(tensor.shape[axis]).reshape(*[1] * axis, -1)
        for level, each in enumerate(placements):
            if getattr(each, "dim", None) == axis:
                shards, _ = each._split_tensor(places, mesh.size(level), with_padding=False)
                places = shards[mesh.get_local_rank(level)]
        if (places.flatten().diff() != 1).any():
            return True
    return False


def index_of(block: Part) -> tuple[slice, ...]:
    return tuple(slice(at, at + n) for at, n in zip(block.offset, block.data.shape, strict=True))


def save_together(
    folder: Any,
    state: Any,
    *,
    metadata: Any = None,
    max_shard_size: Any = None,
    background: bool = False,
    progress: Any = None,
    storage_options: Any = None,
) -> Future[None] | None:
    if max_shard_size is not None:
        raise InvalidArgumentError("Each rank writes one file, so leave out max_shard_size.")
    group, rank = _group_of(dist.group.WORLD), dist.get_rank()
    # Of a block or a tensor that several ranks have, only the first writes it.
    places = _on_all_ranks(lambda: _places(state), None)
    mine = {name for name, *_ in places[rank].difference(*places[:rank])}
    written: Future[Any] = Future()
    try:
        options = {"progress": progress, "storage_options": storage_options}
        outcome = save_parts(folder, _share(state, mine), background=background, **options)
        if isinstance(outcome, Future):
            written = outcome
        else:
            written.set_result(outcome)
    except Exception as error:
        written.set_exception(error)

    def commit(*_: object) -> None:
        receipts = _on_all_ranks(written.result, group)
        options = {"metadata": metadata, "storage_options": storage_options}
        _on_all_ranks(lambda: None if rank else commit_parts(folder, receipts, **options), group)

    return running.run(group, [], commit, None, background)


def _places(state: Any) -> set[tuple[Any, ...]]:
    """Return the name of each tensor that this rank has, with where its block lies if any."""
    places: set[tuple[Any, ...]] = set()
    for name, leaf in flatten(state).leaves.items():
        if not is_dtensor(leaf):
            places.add((name,))
        elif (block := block_of(leaf)) is not None:
            places.add((name, block.offset, tuple(block.data.shape)))
    return places


def _share(node: Any, mine: set[str], path: tuple[object, ...] = ()) -> Any:
    """Return a tree without the tensors that other ranks write. In a list, None keeps a place."""

    def is_kept(key: object, child: object) -> bool:
        return not isinstance(child, torch.Tensor) or ".".join(map(str, (*path, key))) in mine

    if isinstance(node, Mapping):
        return {k: _share(v, mine, (*path, k)) for k, v in node.items() if is_kept(k, v)}
    if isinstance(node, list | tuple):
        kept = [_share(v, mine, (*path, k)) if is_kept(k, v) else None for k, v in enumerate(node)]
        return kept if isinstance(node, list) else tuple(kept)
    return block_of(node) if is_dtensor(node) else node


@functools.lru_cache(1)
def _group_of(world: object) -> Any:
    """A commit in the background needs a group on which the training loop sends nothing."""
    return dist.new_group(backend="gloo")


def _on_all_ranks(step: Callable[[], T], group: Any) -> list[T]:
    """Return what `step` gives on each rank, or raise on all of them if it fails on any."""
    outcomes: list[Any] = [None] * dist.get_world_size()
    try:
        result = step()
    except Exception as error:
        dist.all_gather_object(outcomes, (None, f"{type(error).__name__}: {error}"), group)
        raise
    dist.all_gather_object(outcomes, (result, None), group)
    for rank, (_, failure) in enumerate(outcomes):
        if failure is not None:
            raise StorageError(f"The save failed on rank {rank} with {failure}")
    return [result for result, _ in outcomes]
