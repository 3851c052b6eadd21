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

from storage_core._checkpoint.formats.entries import Leaf, Repeated
from storage_core._checkpoint.text import is_text, quoted
from storage_core.errors import FileFormatError, InvalidArgumentError

VERSION = 1
_DEEPEST = 100
# A longer list of numbers or run of bytes at the top level is a tensor and nothing else.
_MOST_REPEATED = 2**20
_NUMPY_NUMBERS = (np.bool_, np.integer, np.float16, np.float32, np.float64)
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
_READERS: dict[str, Callable[[str], Any]] = {
    "none": lambda _: None,
    "true": lambda _: True,
    "false": lambda _: False,
    "int": lambda text: int(text, 16),
    "float": float,
    "str": _unescape,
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


def flatten(tree: object) -> Flattened:
    if not isinstance(tree, Mapping | list | tuple):
        raise InvalidArgumentError(
            f"tensors must be a dict, list or tuple of data, not a {type(tree).__name__}."
        )
    leaves: dict[str, Any] = {}
    lines = [str(VERSION)]

    def add_leaf(kind: str, path: tuple[object, ...], data: object) -> None:
        name = _dotted(path)
        if not is_text(name):
            raise InvalidArgumentError(f"A tensor's name must be Unicode text, not {quoted(name)}.")
        if name in leaves:
            raise InvalidArgumentError(
                f"Two tensors would both be stored as {quoted(name)}. Rename one of them."
            )
        leaves[name] = data
        lines.append(f"{kind} {_escape(name)}")

    def add(node: Any, path: tuple[object, ...], only_plain: bool) -> None:
        if len(path) > _DEEPEST:
            raise InvalidArgumentError(
                f"{quoted(_dotted(path))} holds itself, or is over {_DEEPEST} levels deep."
            )
        if len(path) == 1 and not only_plain and (count := _count_as_tensor(node)) is not None:
            only_plain = count <= _MOST_REPEATED
            add_leaf("value" if only_plain else "tensor", path, node)
            if not only_plain:
                return
        node = _as_python(node)
        if write := _WRITERS.get(type(node)):
            lines.append(write(node))
        elif isinstance(node, Mapping):
            lines.append(f"dict {len(node)}")
            for key, child in node.items():
                add(key, (*path, key), True)
                add(child, (*path, key), only_plain)
        elif kind := next((k for k, base in _SEQUENCES.items() if isinstance(node, base)), None):
            lines.append(f"{kind} {len(node)}")
            for place, child in enumerate(node):
                add(child, (*path, place), only_plain or kind.endswith("set"))
        elif only_plain or (
            isinstance(node, str | bytes | numbers.Number) and not isinstance(node, np.generic)
        ):
            raise InvalidArgumentError(
                f"The {type(node).__name__} at {quoted(_dotted(path))} cannot be saved. Use None, "
                "a bool, an int, a float, a str or bytes there."
            )
        else:
            add_leaf("array" if isinstance(node, np.ndarray | np.generic) else "tensor", path, node)

    add(tree, (), False)
    is_flat = isinstance(tree, Mapping) and list(tree) == list(leaves)
    if is_flat and all(line.startswith("tensor ") for line in lines[3::2]):
        return Flattened(leaves, None)
    return Flattened(leaves, "\n".join(lines))


def restore(record: str, stored: Collection[str]) -> Any:
    """Return the tree with a Leaf for each tensor, or None unless the record fits their names."""
    version, _, body = record.partition("\n")
    if version.isdecimal() and version != str(VERSION):
        raise FileFormatError(
            f"the record of its tree has version {version[:20]}, and this release reads version "
            f"{VERSION}. Upgrade storage-core, or load it without nested=True."
        )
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


def _as_python(node: Any) -> Any:
    is_plain = isinstance(node, (*_NUMPY_NUMBERS, np.str_, np.bytes_))
    return node.item() if is_plain else node


def _count_as_tensor(node: Any) -> int | None:
    """Return how many elements a plain value has, if one dtype and shape can hold them."""
    if type(node) is bytes:
        return len(node)
    level = [node]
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
