"""Describes the public API in lines of text, and says which lines of an older text it breaks."""

import dataclasses
import inspect
import re
import types
from inspect import Parameter

import storage_core
import storage_core.backend
import storage_core.pickles
import storage_core.testing

MODULES = (storage_core, storage_core.backend, storage_core.pickles, storage_core.testing)
SPECIAL = {
    *("__array__", "__cuda_array_interface__", "__dlpack__", "__dlpack_device__"),
    *("__copy__", "__deepcopy__", "__enter__", "__getitem__", "__len__"),
}
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def exported():
    """Map the dotted name of everything in a public module's `__all__` to the object."""
    return {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in MODULES
        for name in sorted(module.__all__)
    }


def members(cls):
    """Map each public member of a class to its value. A bare annotation has None."""
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    names = {*dir(cls), *inspect.get_annotations(cls), *(field.name for field in fields)}
    public = sorted(name for name in names if name in SPECIAL or not name.startswith("_"))
    return {name: getattr(cls, name, None) for name in public}


def is_protocol(value):
    return getattr(value, "_is_protocol", False)


def has_own_members(value):
    """Say whether this is a class whose members are API, which an error's and a suite's are not."""
    is_suite = value is storage_core.testing.BackendTests
    return inspect.isclass(value) and not issubclass(value, Exception) and not is_suite


def signature(function):
    """Give the parameters with their kinds and defaults. Annotations may be reworded."""
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        # Compiled code reports `self` and an operator's operands as positional-only.
        if parameter.name == "self" or isinstance(function, types.WrapperDescriptorType):
            parameter = parameter.replace(kind=Parameter.POSITIONAL_OR_KEYWORD)
        parameters.append(parameter.replace(annotation=Parameter.empty))
    return str(inspect.Signature(parameters))


def describe():
    for path, value in exported().items():
        if has_own_members(value):
            yield path if is_protocol(value) else f"{path}{signature(value)}"
            for name, member in members(value).items():
                yield f"{path}.{name}{signature(member) if callable(member) else ''}"
        elif not inspect.isclass(value):
            yield f"{path}{signature(value) if callable(value) else ''}"
        elif issubclass(value, Exception):
            yield f"{path}: {', '.join(sorted(base.__name__ for base in value.__bases__))}"
        else:
            yield path


def broken(lines):
    """List the lines, from an earlier `describe`, that a program can no longer rely on."""
    current = dict(map(_split, describe()))

    def holds(path, detail):
        if path not in current:
            return False
        if detail.startswith(":"):
            ancestors = {base.__name__ for base in exported()[path].__mro__}
            return set(detail[2:].split(", ")) <= ancestors
        if detail.startswith("(") and current[path].startswith("("):
            return binds_alike(detail, current[path])
        return detail == current[path]

    return [line for line in lines if not holds(*_split(line))]


def binds_alike(old, new):
    """Say whether each call that fits the signature `old` means the same under `new`."""
    before, after = _parse(old), _parse(new)
    places = [name for name, parameter in before.items() if parameter.kind in _POSITIONAL]
    new_places = [name for name, parameter in after.items() if parameter.kind in _POSITIONAL]
    if new_places[: len(places)] != places:
        return False
    for name, was in before.items():
        now = after.get(name)
        if now is None or now.kind not in (was.kind, Parameter.POSITIONAL_OR_KEYWORD):
            return False
        if was.default is not Parameter.empty and repr(now.default) != repr(was.default):
            return False
    added = [parameter for name, parameter in after.items() if name not in before]
    return all(p.default is not Parameter.empty or p.kind in _VARIADIC for p in added)


def _split(line):
    return re.fullmatch(r"([\w.]+)(.*)", line).groups()


def _parse(text):
    return inspect.signature(eval(f"lambda {text[1:-1]}: None", {})).parameters
