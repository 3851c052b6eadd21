"""Describes the public API in lines of text."""

import dataclasses
import inspect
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
