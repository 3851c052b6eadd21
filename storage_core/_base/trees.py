"""Walks nested dicts, lists and tuples, such as a batch or a model's state."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from storage_core.errors import InvalidArgumentError

_DEEPEST = 100


def map_leaves(tree: Any, change: Callable[[Any], Any], depth: int = 0) -> Any:
    """Return a tree of the same form, with `change` applied to whatever is no container."""
    if depth > _DEEPEST:
        raise InvalidArgumentError(f"The data holds itself, or is over {_DEEPEST} levels deep.")
    if isinstance(tree, Mapping):
        return {key: map_leaves(child, change, depth + 1) for key, child in tree.items()}
    if not isinstance(tree, list | tuple):
        return change(tree)
    children = [map_leaves(child, change, depth + 1) for child in tree]
    return children if isinstance(tree, list) else getattr(tree, "_make", tuple)(children)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(tree, found.append)
    return found
