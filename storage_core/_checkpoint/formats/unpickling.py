"""Reads a pickle as data. `pickletools` decodes the opcodes, and a loop here builds the values.

Python's own unpickler is never used: even with its globals restricted, a few bytes can make it take
gigabytes, hash for ever or overflow the C stack. Here a global is only a name: either one in the
caller's table, or an `Opaque`. Every step counts against a budget.
"""

from __future__ import annotations

import pickletools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from storage_core._checkpoint.text import printable
from storage_core.errors import FileFormatError

# A tensor takes about 35 steps. A larger file may take one for every two of its bytes.
MOST_STEPS, _MOST_STEPS_EVER = 2**22, 2**26
_TALLEST_STACK = 2**17  # Or, in a larger file, one for every 32 steps.
_LONGEST_KEY = 16
_LONG_STRING = 256
_MOST_INTEGER_BITS = 2048  # Python refuses to print one that is much longer.

_LITERALS = {
    *("BININT", "BININT1", "BININT2", "FLOAT", "BINFLOAT"),
    *("UNICODE", "BINUNICODE", "BINUNICODE8", "SHORT_BINUNICODE"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_SHORT_TUPLES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_SIZED = (str, bytes, bytearray, list, tuple, dict, set, frozenset)
_PYTHON_2_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}


class Global:
    """A name that a pickle may use, and what calling it gives, if it may be called."""

    def __init__(self, name: str, call: Callable[..., object] | None = None) -> None:
        self.name, self.call = name, call

    def __repr__(self) -> str:
        return self.name


class Opaque:
    """An object of a pickle, as inert data. Its class was never imported, and nothing was run.

    Attributes:
        name: The class or function that would make it, such as "argparse.Namespace".
        args: What that would be called with.
        state: What the object would then be given, which is most often a dict of its attributes.
    """

    __slots__ = ("_items", "args", "name", "state")

    def __init__(self, name: str, args: tuple[Any, ...] = (), state: Any = None) -> None:
        self.name, self.args, self.state = name, args, state
        self._items: Any = None  # What a pickle adds to it, if it is a kind of dict or list.

    def __repr__(self) -> str:
        return f"<Opaque {printable(self.name[:200])}>"


class StatefulDict(dict[Any, Any]):
    """One of the standard library's kinds of dict, which may have attributes too."""

    state: Any = None


class Rules(NamedTuple):
    """What a pickle may refer to: globals by their dotted names, and persistent ids."""

    globals: Mapping[str, Global]
    persistent: Callable[[Any], object]


def load(file: Any, rules: Rules, size: int = 0) -> Any:
    """Return the value of the next pickle in `file`, which has `read` and `readline`.

    The budget grows with `size`, which is how many bytes the file takes where it is stored.
    """
    try:
        return _Machine(rules, min(max(MOST_STEPS, size // 2), _MOST_STEPS_EVER)).run(file)
    except FileFormatError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
        raise FileFormatError(
            f"the pickle is truncated or damaged: {printable(str(error)[:200])}."
        ) from None


def as_key(key: Any) -> Any:
    """Wrap a key that is slow to hash, or could be made to collide with many others."""
    parts = [key]
    for part in parts:
        if type(part) in (tuple, frozenset) and len(parts) + len(part) <= _LONGEST_KEY + 1:
            parts += part
        elif isinstance(part, tuple | frozenset | complex) or (
            type(part) is int and not -(2**63) <= part < 2**64
        ):
            return Opaque(f"builtins.{type(key).__name__}", (key,))
    return key


def _items_of(target: Any, kind: type) -> Any:
    if type(target) is not Opaque:
        return target
    if target._items is None:
        target._items = kind()
    return target._items


class _Machine:
    def __init__(self, rules: Rules, most_steps: int) -> None:
        self.rules, self.most_steps = rules, most_steps
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.steps = 0
        self.strings: dict[str | bytes, str | bytes] = {}

    def run(self, file: Any) -> Any:
        stack, marks = self.stack, self.marks
        memo: dict[int, Any] = {}
        argument: Any
        tallest = max(_TALLEST_STACK, self.most_steps // 32)
        for opcode, argument, _ in pickletools.genops(file):
            name = opcode.name
            self.steps += 1
            if name in _LITERALS:
                stack.append(self._interned(argument))
            elif name in ("BINPUT", "LONG_BINPUT", "PUT", "MEMOIZE"):
                index = len(memo) if argument is None else argument
                if not 0 <= index <= self.steps:
                    raise FileFormatError(f"the pickle is damaged: it has the memo index {index}.")
                memo[index] = stack[-1]
            elif name in ("BINGET", "LONG_BINGET", "GET"):
                stack.append(memo[argument])
            elif name == "MARK":
                marks.append(len(stack))
            elif name == "TUPLE":
                stack.append(tuple(self._since_mark()))
            elif name in ("REDUCE", "NEWOBJ"):
                arguments = stack.pop()
                stack.append(self._interned(self._call(stack.pop(), arguments)))
            elif name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            elif name in _SHORT_TUPLES:
                stack.append(tuple([stack.pop() for _ in range(_SHORT_TUPLES[name])][::-1]))
            else:
                self._step(name, argument)
            if self.steps > self.most_steps or len(stack) + len(marks) > tallest:
                raise FileFormatError(
                    f"the pickle is too large: the limits are {self.most_steps} steps, and "
                    f"{tallest} values in one tuple."
                )
        return stack.pop()

    def _step(self, name: str, argument: Any) -> None:
        stack = self.stack
        match name:
            case "BINPERSID":
                stack.append(self.rules.persistent(stack.pop()))
            case "NEWOBJ_EX":
                keywords, arguments = stack.pop(), stack.pop()
                stack.append(self._opaque(stack.pop().name, (arguments, keywords)))
            case "INST" | "OBJ":
                items = self._since_mark()
                function = items.pop(0) if name == "OBJ" else self._find(*argument.split(" ", 1))
                stack.append(self._call(function, tuple(items)))
            case "INT" | "LONG" | "LONG1" | "LONG4":
                if argument.bit_length() > _MOST_INTEGER_BITS:
                    raise ValueError(f"an integer has more than {_MOST_INTEGER_BITS} bits")
                stack.append(argument)
            case "GLOBAL":
                stack.append(self._find(*argument.split(" ", 1)))
            case "EXT1" | "EXT2" | "EXT4":
                stack.append(self._opaque(f"copyreg.extension_{argument}"))
            case "STACK_GLOBAL":
                attribute = stack.pop()
                stack.append(self._find(stack.pop(), attribute))
            case "EMPTY_DICT" | "EMPTY_LIST" | "EMPTY_SET":
                self.steps += 4  # They take more memory than other steps.
                stack.append({"EMPTY_DICT": dict, "EMPTY_LIST": list, "EMPTY_SET": set}[name]())
            case "SETITEM" | "SETITEMS":
                items = [stack.pop(-2), stack.pop()] if name == "SETITEM" else self._since_mark()
                pairs = zip(map(as_key, items[::2]), items[1::2], strict=True)
                dict.update(_items_of(stack[-1], dict), pairs)
            case "APPEND" | "APPENDS":
                items = [stack.pop()] if name == "APPEND" else self._since_mark()
                list.extend(_items_of(stack[-1], list), items)
            case "ADDITEMS":
                items = self._since_mark()
                set.update(stack[-1], map(as_key, items))
            case "FROZENSET":
                self.steps += 4
                stack.append(frozenset(map(as_key, self._since_mark())))
            case "BUILD":
                state = stack.pop()
                if isinstance(stack[-1], Opaque | StatefulDict):
                    stack[-1].state = state
                elif type(stack[-1]) is not dict:
                    raise ValueError(f"it sets the state of a {type(stack[-1]).__name__}")
            case "BINSTRING" | "SHORT_BINSTRING":  # Python 2's text and bytes alike.
                text = argument.encode("latin-1").decode("utf-8", "surrogateescape")
                stack.append(self._interned(text))
            case "POP":  # These two end a tuple that holds itself.
                stack.pop()
            case "POP_MARK":
                self._since_mark()
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                raise FileFormatError(f"the pickle has the opcode {name}, which we do not read.")

    def _interned(self, value: Any) -> Any:
        """Make equal long strings one object, so that comparing them as keys takes no time."""
        if type(value) in (str, bytes) and len(value) > _LONG_STRING:
            return self.strings.setdefault(value, value)
        return value

    def _since_mark(self) -> list[Any]:
        mark = self.marks.pop()
        items = self.stack[mark:]
        del self.stack[mark:]
        return items

    def _find(self, module: Any, attribute: Any) -> Global | Opaque:
        if type(module) is not str or type(attribute) is not str:
            raise ValueError("a global has no name")
        name = f"{_PYTHON_2_MODULES.get(module, module)}.{attribute}"
        self.steps += len(name) // 32
        return self.rules.globals.get(name) or self._opaque(name)

    def _opaque(self, name: str, arguments: tuple[Any, ...] = ()) -> Opaque:
        self.steps += 2
        return Opaque(name, arguments)

    def _call(self, function: Any, arguments: Any) -> object:
        if type(function) not in (Global, Opaque) or type(arguments) is not tuple:
            raise ValueError("it calls what is not a function")
        if type(function) is Opaque and (function.args or function.state is not None):
            return self._opaque("operator.call", (function, arguments))
        if type(function) is Opaque or function.call is None:
            return self._opaque(function.name, arguments)
        # A pickle could pass one large value again and again, to have it copied each time.
        for argument in arguments[:2]:
            if isinstance(argument, _SIZED):
                self.steps += len(argument) // (32 if isinstance(argument, str | bytes) else 1)
        self.steps += 2 + len(arguments) // 8
        return function.call(*arguments)
