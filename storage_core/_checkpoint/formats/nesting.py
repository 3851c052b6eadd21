"""Puts loaded tensors into a saved tree, whatever format it came from."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from storage_core._checkpoint.formats.entries import Leaf, Repeated
from storage_core._checkpoint.formats.unpickling import Opaque
from storage_core.errors import FileFormatError


def nest(tree: Callable[[], Any] | None, tensors: dict[str, Any]) -> Any:
    return tensors if tree is None else filled(tree(), tensors)


def filled(tree: Any, tensors: Mapping[str, Any]) -> Any:
    """Return a copy of `tree` with `tensors` in place of its Leaves.

    A Leaf with no tensor is left out of a dict, and is None elsewhere, so that positions hold.
    A tensor with no Leaf goes into the deepest dict that its name leads to.
    """
    filling = _Filling(tensors)
    try:
        root = filling.copy(tree)
        while filling.unfinished:  # Objects may form a chain of any length.
            original, copy = filling.unfinished.popleft()
            copy.args, copy.state = filling.copy(original.args), filling.copy(original.state)
    except RecursionError:
        raise FileFormatError("The checkpoint's values are nested too deeply to copy.") from None
    if homeless := [name for name in tensors if name not in filling.placed]:
        if type(root) is not dict:
            root = {tree.name if type(tree) is Leaf else "": root}
        for name in homeless:
            branch, rest = root, name
            while "." in rest and type(branch.get(rest.partition(".")[0])) is dict:
                key, _, rest = rest.partition(".")
                branch = branch[key]
            branch[rest] = tensors[name]
    return root


def leaves_of(tree: Any) -> list[Leaf]:
    found, seen, waiting = [], set(), [tree]
    while waiting:
        if id(node := waiting.pop()) in seen:
            continue
        seen.add(id(node))
        if type(node) is Leaf:
            found.append(node)
        elif type(node) is Opaque:
            waiting += [node.args, node.state]
        elif type(node) in (dict, list, tuple):
            waiting += node.values() if type(node) is dict else node
    return found


class _Filling:
    def __init__(self, tensors: Mapping[str, Any]) -> None:
        self._tensors = tensors
        self._copies: dict[int, Any] = {}
        self.placed: set[str] = set()
        self.unfinished: deque[tuple[Opaque, Opaque]] = deque()

    def copy(self, value: Any) -> Any:
        kind, copies = type(value), self._copies
        if kind is Leaf:
            self.placed.add(value.name)
            return self._tensors.get(value.name)
        if kind is Repeated:
            self.placed.add(value.name)
            is_kept = self._tensors.get(value.name) is value  # As when a tree is saved again.
            return value if is_kept else self.copy(value.value)
        if id(value) in copies:
            return copies[id(value)]
        copy: Any
        if kind is dict:
            copy = copies[id(value)] = {}
            for key, item in value.items():
                if type(item) is not Leaf or item.name in self._tensors:
                    copy[self._key(key)] = self.copy(item)
        elif kind is list:
            copy = copies[id(value)] = []
            copy += [self.copy(item) for item in value]
        elif kind is tuple:
            copy = copies[id(value)] = tuple([self.copy(item) for item in value])
        elif kind in (set, frozenset):
            copy = copies[id(value)] = kind(map(self._key, value))
        elif kind is Opaque:
            copy = copies[id(value)] = Opaque(value.name)
            self.unfinished.append((value, copy))
        elif kind is bytearray:
            copy = copies[id(value)] = value.copy()
        else:
            return value
        return copy

    def _key(self, key: Any) -> Any:
        """A tensor that was a key, as in a pickled optimizer, is given by its name."""
        if type(key) in (tuple, frozenset):
            return type(key)(map(self._key, key))
        return key.name if type(key) is Leaf else self.copy(key)
