"""The record of a saved tree: all that its tensors do not say, as text in a file's metadata.

The first line is the version. Each other line is a node, as a kind and a text, and comes before
its children. docs/saving.md defines the format, which must stay readable for ever.
"""

from __future__ import annotations

import base64
import numbers
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from storage_core._base.dtypes import NDArray
from storage_core._checkpoint.formats.entries import Leaf, Repeated
from storage_core._checkpoint.formats.unpickling import Opaque
from storage_core._checkpoint.text import MOST_JSON_BYTES, is_text, quoted
from storage_core.errors import FileFormatError, InvalidArgumentError

VERSION = 1
_DEEPEST, _MOST_NODES = 100, 2**22
# A longer list of numbers or run of bytes at the top level is stored only as a tensor.
_MOST_REPEATED = 2**20
_LONG: dict[str, Callable[[NDArray], Any]] = {
    "bytes": lambda array: array.tobytes(),
    "list": lambda array: array.tolist(),
    "tuple": lambda array: tuple(np.atleast_1d(array).tolist()),
}
_NUMPY_NUMBERS = (np.bool_, np.integer, np.float16, np.float32, np.float64)
_NUMPY_PLAIN = (*_NUMPY_NUMBERS, np.str_, np.bytes_)
_CONTAINERS = (dict, list, tuple, set, frozenset, Mapping)
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}


def _escape(text: str) -> str:
    return text.encode("unicode_escape").decode()


def _unescape(text: str) -> str:
    return text.encode("ascii").decode("unicode_escape")


_WRITERS: dict[type, Callable[[Any], str]] = {
    type(None): lambda _: "none",
    bool: lambda value: "true" if value else "false",
    int: lambda value: f"int {value:#x}",  # Python refuses to print a long integer in decimal.
    float: lambda value: f"float {value!r}",
    str: lambda value: f"str {_escape(value)}",
    bytes: lambda value: f"bytes {base64.b64encode(value).decode()}",
}
_WRITERS_OF_LOADED: dict[type, Callable[[Any], str]] = {
    complex: lambda value: f"complex {value!r}",
    bytearray: lambda value: f"bytearray {base64.b64encode(value).decode()}",
}
_READERS: dict[str, Callable[[str], Any]] = {
    "none": lambda _: None,
    "true": lambda _: True,
    "false": lambda _: False,
    "int": lambda text: int(text, 16),
    "float": float,
    "complex": complex,
    "str": _unescape,
    "bytearray": lambda text: bytearray(base64.b64decode(text, validate=True)),
    "bytes": lambda text: base64.b64decode(text, validate=True),
}


class Flattened(NamedTuple):
    """A tree as it is stored.

    Attributes:
        leaves: By dotted name, all that is no container or plain value. The caller checks them.
        record: None if the tree is just `leaves`.
    """

    leaves: dict[str, Any]
    record: str | None


def flatten(tree: object, *, is_loaded: bool = False) -> Flattened:
    """Name the tensors of a tree, and record the rest.

    Args:
        is_loaded: The tree is another checkpoint's. Its leaves are Leaf records, which keep their
            names, and it may hold whatever a load can give.
    """
    if not (is_loaded or isinstance(tree, Mapping | list | tuple)):
        raise InvalidArgumentError(
            f"tensors must be a dict, list or tuple of data, not a {type(tree).__name__}."
        )
    recorder = _Recorder(is_loaded)
    recorder.add(tree, (), only_plain=False)
    leaves, lines = recorder.leaves, recorder.lines
    is_flat = isinstance(tree, Mapping) and list(tree) == list(leaves)
    if is_flat and all(line.startswith("tensor ") for line in lines[3::2]):
        return Flattened(leaves, None)
    return Flattened(leaves, "\n".join(lines))


class _Recorder:
    def __init__(self, is_loaded: bool) -> None:
        self.leaves: dict[str, Any] = {}
        self.lines: list[str] = []
        self._is_loaded, self._size = is_loaded, 0
        self._writers = _WRITERS | _WRITERS_OF_LOADED if is_loaded else _WRITERS
        self._note(str(VERSION))

    def add(self, node: Any, path: tuple[object, ...], only_plain: bool) -> None:
        if len(path) > _DEEPEST:
            raise InvalidArgumentError(
                f"{quoted(_dotted(path))} holds itself, or is over {_DEEPEST} levels deep."
            )
        if len(path) == 1 and not (only_plain or self._is_loaded):
            count = _count_as_tensor(node)
            if count is not None:
                only_plain = count <= _MOST_REPEATED
                self._add_leaf("value" if only_plain else _kind_of_long(node), _dotted(path), node)
                if not only_plain:
                    return
        node = node.item() if isinstance(node, _NUMPY_PLAIN) else node
        if write := self._writers.get(type(node)):
            self._note(write(node))
        elif isinstance(node, _CONTAINERS):
            self._add_children(node, path, only_plain)
        elif self._is_loaded and type(node) in (Leaf, Repeated, Opaque):
            self._add_loaded(node, path)
        elif only_plain or self._is_loaded or _is_other_scalar(node):
            raise InvalidArgumentError(
                f"The {type(node).__name__} at {quoted(_dotted(path))} cannot be saved. Use None, "
                "a bool, an int, a float, a str or bytes there."
            )
        else:
            self._add_leaf(_kind_of(node), _dotted(path), node)

    def _add_children(self, node: Any, path: tuple[object, ...], only_plain: bool) -> None:
        if isinstance(node, Mapping):
            self._note(f"dict {len(node)}")
            for key, child in node.items():
                self.add(key, (*path, key), True)
                self.add(child, (*path, key), only_plain)
            return
        kind = next(kind for kind, base in _SEQUENCES.items() if isinstance(node, base))
        self._note(f"{kind} {len(node)}")
        for place, child in enumerate(node):
            self.add(child, (*path, place), only_plain or kind.endswith("set"))

    def _add_loaded(self, node: Leaf | Repeated | Opaque, path: tuple[object, ...]) -> None:
        if isinstance(node, Leaf):
            self._add_leaf(_kind_of(node), node.name, node)
        elif isinstance(node, Repeated):
            self._add_leaf("value", node.name, node)
            self.add(node.value, path, True)
        else:
            self._note(f"opaque {_escape(node.name)}")
            self.add(node.args, (*path, "args"), False)
            self.add(node.state, (*path, "state"), False)

    def _add_leaf(self, kind: str, name: str, data: object) -> None:
        if not is_text(name):
            raise InvalidArgumentError(f"A tensor's name must be Unicode text, not {quoted(name)}.")
        if name in self.leaves and not self._is_loaded:
            raise InvalidArgumentError(
                f"Two tensors would both be stored as {quoted(name)}. Rename one of them."
            )
        self.leaves[name] = data
        self._note(f"{kind} {_escape(name)}")

    def _note(self, line: str) -> None:
        self.lines.append(line)
        self._size += len(line)
        if self._size > MOST_JSON_BYTES or len(self.lines) > _MOST_NODES:
            raise InvalidArgumentError(
                f"The tree has over 100 MB of plain values, or over {_MOST_NODES} nodes. "
                "Put long lists and bytes in arrays."
            )


def _kind_of(leaf: object) -> str:
    if isinstance(leaf, Leaf):
        return f"long-{leaf.was}" if leaf.was else "array" if leaf.is_array else "tensor"
    return "array" if isinstance(leaf, np.ndarray | np.generic) else "tensor"


def _kind_of_long(value: Any) -> str:
    """Say how to make a plain value of its tensor again, if that gives just the same."""
    if type(value) is bytes:
        return "long-bytes"
    level = value
    while set(map(type, level)) == {list}:
        level = [child for each in level for child in each]
    kinds = {type(np.array(value).item(0))}
    if set(map(type, level)) != kinds:
        return "tensor"
    return "long-list" if isinstance(value, list) else "long-tuple"


def with_long_values(tree: Any, read: Callable[[str], NDArray]) -> Any:
    """Put back the values that only their tensors hold. They are all at the top level."""

    def restored(node: Any) -> Any:
        if type(node) is Leaf and node.was:
            return Repeated(node.name, _LONG[node.was](read(node.name)))
        return node

    children = tree.values() if type(tree) is dict else tree if type(tree) in (list, tuple) else ()
    if not any(type(child) is Leaf and child.was for child in children):
        return tree
    values = map(restored, children)
    return dict(zip(tree, values, strict=True)) if type(tree) is dict else type(tree)(values)


def restore(record: str, stored: Collection[str]) -> Any:
    """Return the tree with a Leaf for each tensor, or None unless the record fits their names."""
    version, _, body = record.partition("\n")
    if version.isdecimal() and version != str(VERSION):
        raise FileFormatError(
            f"the record of its tree has version {version[:20]}, and this release reads version "
            f"{VERSION}. Upgrade storage-core, or load it without nested=True."
        )
    if body.count("\n") >= _MOST_NODES:
        return None
    lines: Iterator[str] = iter(body.split("\n"))
    names: set[str] = set()

    def read(depth: int) -> Any:
        kind, _, text = next(lines).partition(" ")
        if kind in _READERS:
            return _READERS[kind](text)
        if depth > _DEEPEST + 1:
            raise ValueError("too deep")
        if kind in ("tensor", "array", "value"):
            names.add(name := _unescape(text))
            return (
                Repeated(name, read(depth + 1)) if kind == "value" else Leaf(name, kind == "array")
            )
        if kind.startswith("long-") and kind[5:] in _LONG:
            names.add(name := _unescape(text))
            return Leaf(name, was=kind[5:])
        if kind == "opaque":
            return Opaque(_unescape(text), read(depth + 1), read(depth + 1))
        if kind == "dict":
            return {read(depth + 1): read(depth + 1) for _ in range(int(text))}
        return _SEQUENCES[kind]([read(depth + 1) for _ in range(int(text))])

    try:
        tree = read(0)
    except (KeyError, StopIteration, TypeError, ValueError):
        return None
    is_whole = version == str(VERSION) and next(lines, None) is None
    return tree if is_whole and names == set(stored) else None


def _dotted(path: tuple[object, ...]) -> str:
    return ".".join(map(str, path))


def _is_other_scalar(node: object) -> bool:
    return isinstance(node, str | bytes | numbers.Number) and not isinstance(node, np.generic)


def _count_as_tensor(node: Any) -> int | None:
    """Return how many elements a plain value has, if one dtype and shape can hold them."""
    if type(node) is bytes:
        return len(node)
    if not isinstance(node, (list, tuple, int, float, *_NUMPY_NUMBERS)):
        return None
    level: list[Any] = [node]
    for _ in range(_DEEPEST):
        if not (level and all(isinstance(each, list | tuple) for each in level)):
            break
        if len(set(map(len, level))) > 1 or id(node) in map(id, level[0]):
            return None
        level = [child for each in level for child in each]
    kinds = set(map(type, level))
    if not all(kind in (bool, int, float) or issubclass(kind, _NUMPY_NUMBERS) for kind in kinds):
        return None
    try:
        return None if np.array(node).dtype.hasobject else len(level)
    except ValueError:  # It has too many axes.
        return None
