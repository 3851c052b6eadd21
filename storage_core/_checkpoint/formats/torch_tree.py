"""Names each tensor of an unpickled value by its path, and copies the value with Leaves for them.

A pickle is a graph: it can hold one list in many places, or in itself. Containers and submodules
are named along every path, as `state_dict` names them, so each visit is counted. Objects link to
each other freely, so what lies under their attributes is named last, and once.
"""

from __future__ import annotations

import enum
from collections import deque
from collections.abc import Callable
from typing import Any

from storage_core._checkpoint.formats.entries import Leaf
from storage_core._checkpoint.formats.torch_values import StoredTensor, as_tensor
from storage_core._checkpoint.formats.unpickling import Global, Opaque
from storage_core._checkpoint.text import quoted
from storage_core.errors import FileFormatError

_DEEPEST = 100
# A larger file may hold one for every four of its bytes.
_MOST_VALUES, _MOST_VALUES_EVER = 2**20, 2**24
_PLAIN = {str, int, bool, float, complex, bytes, bytearray, type(None)}
_MODULE_PARTS = ("_parameters", "_buffers", "_modules")


class _Role(enum.Enum):
    """What a value is to whatever holds it."""

    ITEM = enum.auto()  # It lies in containers alone. If it is no tensor, it is metadata.
    MEMBER = enum.auto()  # A module's parameter, buffer or submodule.
    ATTRIBUTE = enum.auto()
    ASIDE = enum.auto()  # Here a tensor needs no second name, as in an RNN's `_flat_weights`.


class Walk:
    """All that a value holds.

    Attributes:
        values: The names and values that are no tensors. A list with no tensor or dict is one.
    """

    def __init__(self, value: Any, stem: str, file_size: int) -> None:
        self.tensors: dict[str, StoredTensor] = {}
        self.values: list[tuple[str, Any]] = []
        self._stem, self._most = stem, min(max(_MOST_VALUES, file_size // 4), _MOST_VALUES_EVER)
        self._visits = self._branches = 0
        self._copies: dict[int, Any] = {}  # By the id of the original, which `value` keeps alive.
        self._described: dict[int, StoredTensor | None] = {}
        self._path: set[int] = set()
        self._later: deque[Callable[[], object]] = deque()
        self.tree = self._visit(None, value, _Role.ITEM)
        while self._later:
            self._later.popleft()()

    def _visit(self, name: str | None, value: Any, role: _Role) -> Any:
        self._count(1 + len(name or "") // 64)
        label, identity = self._stem if name is None else name, id(value)
        named, branches = len(self.values), self._branches
        if type(value) in _PLAIN:
            copy = value
        elif type(value) is Global:
            copy = value.name
        elif tensor := self._tensor(value):
            self._branches += 1
            if role is not _Role.ASIDE or identity not in self._copies:
                return self._add(label, value, tensor)
            return self._copies[identity]
        elif identity in self._copies and (
            identity in self._path or role in (_Role.ATTRIBUTE, _Role.ASIDE)
        ):
            return self._copies[identity]
        else:
            if len(self._path) >= _DEEPEST:
                raise FileFormatError(f"the pickle is nested more than {_DEEPEST} levels deep.")
            copy = self._copy(name, value, role)
        if role is _Role.ITEM:
            is_dict = type(copy) is dict
            if self._branches == branches and not (is_dict and (copy or name is None)):
                self.values[named:] = [(label, copy)]
            self._branches += is_dict
        return copy

    def _tensor(self, value: Any) -> StoredTensor | None:
        if isinstance(value, dict | list | tuple):
            return None
        if id(value) not in self._described:
            try:
                self._described[id(value)] = as_tensor(value, self._to_bytes)
            except FileFormatError:
                raise
            except ValueError as error:
                raise FileFormatError(f"the pickle is damaged: {error}.") from None
        return self._described[id(value)]

    def _to_bytes(self, text: str) -> bytes:
        self._count(len(text) // 32)  # Many arrays could name one text, to have it copied.
        return text.encode("utf-8", "surrogateescape")

    def _add(self, name: str, value: Any, tensor: StoredTensor) -> Leaf:
        wanted, number = name, 1
        while self.tensors.setdefault(name, tensor) is not tensor:
            name = f"{wanted}#{(number := number + 1)}"
            self._count(1 + len(name) // 64)
        leaf = Leaf(name, is_array=type(value) is Opaque)
        if id(value) not in self._copies:
            self._copies[id(value)] = leaf
            self._aside(name, tensor.attributes)
        return leaf

    def _copy(self, name: str | None, value: Any, role: _Role) -> Any:
        """Copy a container or an object. A subclass of dict or list becomes its base."""
        identity, items = id(value), value._items if type(value) is Opaque else value
        # A tuple in itself is met again before it has a copy, so only its depth is noted.
        step = -len(self._path) - 1 if isinstance(value, tuple | set | frozenset) else identity
        self._path.add(step)
        copy: Any
        if items is None:
            copy = self._copies[identity] = Opaque(value.name)
            self._object(name, value, copy, role)
        elif isinstance(items, dict):
            copy = self._copies[identity] = {}
            self._fill(name, items, copy, role)
        elif type(items) is list:
            copy = self._copies[identity] = []
            copy += self._sequence(name, items, role)
        elif type(items) is tuple:
            copy = self._copies[identity] = tuple(self._sequence(name, items, role))
        else:
            keys = [self._key(_join(name, f"{i}"), key) for i, key in enumerate(items)]
            copy = self._copies[identity] = type(items)(keys)
        if items is not None:
            self._aside(name, getattr(value, "state", None))
            self._aside(_join(name, "args"), getattr(value, "args", None))
        self._path.remove(step)
        return copy

    def _sequence(self, name: str | None, items: Any, role: _Role) -> Any:
        self._count(len(items) // 8)
        if _PLAIN.issuperset(map(type, items)):
            return items
        return [self._visit(_join(name, f"{i}"), item, role) for i, item in enumerate(items)]

    def _fill(self, name: str | None, items: Any, copy: dict[Any, Any], role: _Role) -> None:
        for number, (key, item) in enumerate(items.items()):
            if type(key) is str:
                text = key
            else:
                key = self._key(_join(name, f"#{number}.key"), key)
                text = quoted(key) if _is_plain(key) else f"#{number}"
            copy[key] = self._visit(_join(name, text), item, role)

    def _key(self, name: str, key: Any) -> Any:
        if type(key) in (tuple, frozenset):
            return type(key)([self._key(f"{name}.{i}", part) for i, part in enumerate(key)])
        copy = self._visit(name, key, _Role.ASIDE)
        return Opaque(key.name, (copy,)) if type(copy) in (dict, list) else copy

    def _object(self, name: str | None, value: Opaque, copy: Opaque, role: _Role) -> None:
        state, members = value.state, dict[str, Any]()
        role = _Role.ASIDE if role is _Role.ASIDE else _Role.ATTRIBUTE
        if isinstance(state, dict) and all(isinstance(state.get(p), dict) for p in _MODULE_PARTS):
            for part in _MODULE_PARTS:
                self._fill(name, state[part], members.setdefault(part, {}), _Role.MEMBER)
            self._count(len(state))
            state, role = {k: v for k, v in state.items() if k not in members}, _Role.ASIDE

        def finish() -> None:
            copy.args = tuple(self._sequence(name, value.args, role))
            copy.state = self._attributes(name, state, role)
            if members:
                copy.state |= members

        self._later.append(finish)

    def _attributes(self, name: str | None, state: Any, role: _Role) -> Any:
        match state:
            case dict():
                self._fill(name, state, copy := dict[Any, Any](), role)
                return copy
            case (dict() | None as attributes, dict() as slots):
                return type(state)(self._attributes(name, x, role) for x in (attributes, slots))
        return self._visit(_join(name, "state"), state, role)

    def _aside(self, name: str | None, state: Any) -> None:
        """List the tensors in the attributes of what is copied without them."""
        if state is not None:
            self._later.append(lambda: self._attributes(name, state, _Role.ASIDE))

    def _count(self, visits: int) -> None:
        self._visits += visits
        if self._visits > self._most:
            raise FileFormatError(f"the pickle holds more than {self._most} values.")


def _join(name: str | None, text: str) -> str:
    return text if name is None else f"{name}.{text}"


def _is_plain(key: Any) -> bool:
    return all(map(_is_plain, key)) if type(key) in (tuple, frozenset) else type(key) in _PLAIN
